"""The exceptions that Batchyard's packages share. Each message is written for the person who will read it."""

from collections.abc import Iterator, Sequence

AUTHOR_ERRORS = (BaseException,)
"""What a model's code may raise without ending the process. It includes `SystemExit` and `CancelledError`."""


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
    """The caller stalled while it was sending its request."""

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
    """Raise this when a model cannot take an input. Only that input's caller gets a 422, with the message."""

    status = 422
    code = "invalid_input"


class Overloaded(BatchyardError):
    status = 429
    code = "queue_full"

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """The seconds that the caller should wait before it tries again."""


class QuotaExceeded(Overloaded):
    """The caller's key has reached a limit of its own. The model may have room for others."""

    code = "quota_exceeded"


class CallerLeft(BatchyardError):
    """The caller disconnected. No one reads the response, and 499 is the status that proxies log for it."""

    status = 499
    code = "caller_left"


class ModelError(BatchyardError):
    """A model's or a processor's code raised an exception, or broke its side of the interface."""

    code = "model_error"


class FatalError(ModelError):
    """Raise this when the process can no longer be trusted. It is replaced, and its items are run again."""


class LoadError(BatchyardError):
    """A model cannot be downloaded or loaded."""

    status = 503
    code = "model_unavailable"


class DownloadsFull(LoadError):
    """A download does not fit now, but will when downloads that are in use have been released."""


class BreakerOpen(BatchyardError):
    """The model, or the inputs of the caller's key, keep crashing or hanging a stage process."""

    status = 503
    code = "breaker_open"

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class BrokerUnavailable(BatchyardError):
    status = 503
    code = "broker_unavailable"


class BrokerFull(BrokerUnavailable):
    """Redis is at its memory limit."""


class ItemLost(BatchyardError):
    """One attempt at an item was lost. Its gateway makes another, unless replay is off."""

    status = 503
    code = "item_lost"


class CandidateGone(BatchyardError):
    """A rollout's candidate was rejected or replaced while it had a request. No caller gets this error."""


class DeadlineExceeded(BatchyardError):
    status = 504
    code = "deadline_exceeded"


class SetupError(BatchyardError):
    """A resource, a setting or the command line has a mistake."""

    code = "setup_error"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, and then up to three errors that it was raised from."""
    for _ in range(4):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def describe(error: BaseException) -> str:
    """Return one short line about any exception, for use in a response or a status."""
    # Surrogates are replaced, because neither JSON nor MessagePack can encode them.
    text = " ".join(str(error).encode(errors="replace").decode().split())
    if not isinstance(error, BatchyardError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text if len(text) <= 600 else f"{text[:600]}…"


def list_names(names: Sequence[str], most: int = 3) -> str:
    """List the first names for a message, and count the rest, as in "a, b, c and 4 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
