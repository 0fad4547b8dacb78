"""The exceptions that the command line reports as one message, without a traceback."""


class InputError(ValueError):
    """Invalid input that the user can correct. The message names the input and the cause."""


class RunError(RuntimeError):
    """A failure that is not caused by the input, such as divergence or a full disk."""
