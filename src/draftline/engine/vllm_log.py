"""Read what a vLLM server is doing, or why it failed, from its log."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# "(EngineCore pid=12) ERROR 01-31 09:00:00 [core.py:70] ", of which each part may be missing
_PREFIX = re.compile(r"(?:\([^()]*pid=\d+\) ?)*(?:(?P<level>[A-Z]+) \d\d-\d\d [\d:]+ \[[^\]]*\] ?)?")
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception)\b(?::|$)|.*: error: ")
# What the API server raises when the engine has failed. The cause stands further up.
_CONSEQUENCES = ("EngineDeadError", "See root cause above", "See stack trace for root cause", "CancelledError")
_LOST_PROCESS = re.compile(r"(?:died|exited) unexpectedly")  # all that a killed child leaves in the log
_MAX_CHARACTERS = 600


def last_line(log: str) -> str:
    """Return the newest message, without its prefix."""
    messages = _messages(log, skip_warnings=False)
    if not messages:
        return ""
    return messages[-1][:_MAX_CHARACTERS]


def root_cause(log: str) -> str | None:
    """Return the last exception that is more than the echo of another, or else the loss of a process, or else None."""
    messages = _messages(log, skip_warnings=True)  # optional imports that fail are logged with their tracebacks
    for index in reversed(range(len(messages))):
        message = messages[index]
        if not _EXCEPTION.match(message) or any(echo in message for echo in _CONSEQUENCES):
            continue
        if "validation error" in message:  # pydantic says what is wrong on the lines that follow
            message = " ".join(part.strip() for part in messages[index : index + 3])
        return message[:_MAX_CHARACTERS]
    for message in _messages(log, skip_warnings=False):
        if _LOST_PROCESS.search(message):
            return message[:_MAX_CHARACTERS]
    return None


def _messages(log: str, *, skip_warnings: bool) -> list[str]:
    messages = []
    for line in _COLOUR.sub("", log).splitlines():
        prefix = _PREFIX.match(line)
        assert prefix, "the pattern matches the empty string"
        message = "".join(filter(str.isprintable, line[prefix.end() :])).rstrip()
        if message and not (skip_warnings and prefix["level"] == "WARNING"):
            messages.append(message)
    return messages
