"""The one exception that means "nobody is at fault: try again"."""


class InfrastructureError(Exception):
    """A sandbox, a judge or a server failed. It is retried or masked, and is never a reward."""
