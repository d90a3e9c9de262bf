"""The exceptions that tell a user's mistake from a fault that may pass."""


# The one exception that means "the user can fix this".


class UserError(Exception):
    """A mistake in a user's input. Its message names the file, the place and the cause."""


class Diverged(UserError):
    """Training met a loss or a gradient that is not finite."""


# The one exception that means "nobody is at fault: try again".


class InfrastructureError(Exception):
    """A sandbox, a judge or a server failed. It is retried or masked, and is never a reward."""
