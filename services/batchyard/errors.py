"""The one exception tree. Each message is written for the person who will read it."""

from collections.abc import Iterator

AUTHOR_ERRORS = (BaseException,)
"""What a model's code may raise without ending the process: `sys.exit` and a cancelled task too."""


class BatchyardError(Exception):
    """An error that reaches a caller as `{"error": message, "code": code}` with this HTTP status."""

    status = 500
    code = "internal_error"


class MalformedRequest(BatchyardError):
    status = 400
    code = "malformed_request"


class Unauthorized(BatchyardError):
    status = 401
    code = "unauthorized"


class UnknownModel(BatchyardError):
    status = 404
    code = "unknown_model"


class TooSlow(BatchyardError):
    """The caller stalled while sending."""

    status = 408
    code = "request_timeout"


class ModelPinned(BatchyardError):
    status = 409
    code = "model_pinned"


class TooLarge(BatchyardError):
    status = 413
    code = "too_large"


class UnsupportedEncoding(BatchyardError):
    status = 415
    code = "unsupported_encoding"


class InvalidInput(BatchyardError):
    """Raise this when a model cannot take an input: its caller alone gets a 422 with the message."""

    status = 422
    code = "invalid_input"


class Overloaded(BatchyardError):
    status = 429
    code = "queue_full"

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """In seconds."""


class CallerLeft(BatchyardError):
    """No one reads this answer. The status is the one that proxies log for it."""

    status = 499
    code = "caller_left"


class ModelError(BatchyardError):
    """A model's or processor's code raised, or broke its side of the interface."""

    code = "model_error"


class FatalError(ModelError):
    """Raise this when the process is unsound. It exits and is replaced, and its items are run again."""


class LoadError(BatchyardError):
    status = 503
    code = "model_unavailable"


class DownloadsFull(LoadError):
    """A download would fit, but for those that are in use."""


class BrokerUnavailable(BatchyardError):
    status = 503
    code = "broker_unavailable"


class BrokerFull(BrokerUnavailable):
    """Redis is at its memory limit."""


class ItemLost(BatchyardError):
    """An attempt at an item has come to nothing. Its gateway makes another, unless replay is off."""

    status = 503
    code = "item_lost"


class DeadlineExceeded(BatchyardError):
    status = 504
    code = "deadline_exceeded"


class SetupError(BatchyardError):
    """A mistake in a resource, a setting or the command line."""

    code = "setup_error"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and the first few that it wraps."""
    for _ in range(4):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def describe(error: BaseException) -> str:
    """One short line about any exception, fit for a response or a status."""
    text = " ".join(str(error).encode(errors="replace").decode().split())  # no message can hold a surrogate
    if not isinstance(error, BatchyardError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text if len(text) <= 600 else f"{text[:600]}…"
