"""The errors that end a command with a message in place of a traceback."""


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the remedy. Exit status 2."""


class RunError(RuntimeError):
    """A run failed for a reason that the message states. Exit status 1."""


class PreflightError(RunError):
    """A check before training found that the features or the export would be wrong. Exit status 1."""

    def __init__(self, check: str, finding: str) -> None:
        super().__init__(
            f'The preflight check "{check}" failed: {finding}. A drafter trained like this would serve badly. '
            "Check that the target's files are whole, and try --precision fp32 to rule out rounding."
        )


class Stopped(KeyboardInterrupt):
    """A signal ended a run before its last step. The exit status is 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Stopped. The same command resumes the run.")
        self.signal_number = signal_number


def exit_status(error: BaseException) -> int:
    """Return the status with which the command line ends after `error`."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + getattr(error, "signal_number", 2)
    if isinstance(error, InputError):
        return 2
    return 1
