"""The one exception that means "the user can fix this"."""


class UserError(Exception):
    """A mistake in a user's input. Its message names the file, the place and the cause."""


class Diverged(UserError):
    """Training met a loss or a gradient that is not finite."""
