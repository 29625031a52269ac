"""The one exception tree. Each message is written for the person who will read it."""

AUTHOR_ERRORS = (Exception, SystemExit)
"""What a model's code may raise without ending the process."""


class BatchyardError(Exception):
    """An error that reaches a caller as `{"error": message, "code": code}` with this HTTP status."""

    status = 500
    code = "internal_error"


class MalformedRequest(BatchyardError):
    status = 400
    code = "malformed_request"


class UnknownModel(BatchyardError):
    status = 404
    code = "unknown_model"


class ModelPinned(BatchyardError):
    status = 409
    code = "model_pinned"


class TooLarge(BatchyardError):
    status = 413
    code = "too_large"


class InvalidInput(BatchyardError):
    """Raise this when a model cannot take an input: its caller alone gets a 422 with the message."""

    status = 422
    code = "invalid_input"


class CallerLeft(BatchyardError):
    """No one reads this answer. The status is the one that proxies log for it."""

    status = 499
    code = "caller_left"


class ModelError(BatchyardError):
    """A model's or processor's code raised, or broke its side of the interface."""

    code = "model_error"


class LoadError(BatchyardError):
    status = 503
    code = "model_unavailable"


class NoRoomYet(LoadError):
    """A download would fit, but for those that are in use."""


class BrokerUnavailable(BatchyardError):
    status = 503
    code = "broker_unavailable"


class DeadlineExceeded(BatchyardError):
    status = 504
    code = "deadline_exceeded"


class SetupError(BatchyardError):
    """A mistake in a resource, a setting or the command line."""

    code = "setup_error"


def describe(error: BaseException) -> str:
    """One short line about any exception, fit for a response or a status."""
    text = " ".join(str(error).encode(errors="replace").decode().split())  # no message can hold a surrogate
    if not isinstance(error, BatchyardError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text if len(text) <= 600 else f"{text[:600]}…"
