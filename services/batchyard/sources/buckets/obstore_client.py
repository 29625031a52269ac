"""Gives obstore's clients their timeouts and retries, and reads the cause out of their errors."""

import re
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple, Self

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

_NETWORK_CAUSES = {
    "InvalidCertificate": "its certificate is not trusted",
    "dns error": "its name was not found",
    "ConnectionRefused": "the connection was refused",
    "kind: Timeout": "it did not answer in time",
}


class StoreFailure(NamedTuple):
    """Why a request failed. obstore gives that only as text."""

    summary: str
    """The first line of the error. It may quote the server, which may quote a key or a signature."""
    status: int | None
    code: str
    """The server's name for the error, such as `NoSuchBucket`, or an empty string."""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        text, _, details = str(error).partition("\n\nDebug source:")
        causes = (f": {cause}" for sign, cause in _NETWORK_CAUSES.items() if sign in details)
        summary = text.partition("\n")[0] + next(causes, "")
        status = re.search(r"status code: (\d{3})", text)
        code = re.search(r"<Code>(\w+)</Code>", text)
        return cls(summary, int(status[1]) if status else None, code[1] if code else "")

    @property
    def is_network_fault(self) -> bool:
        return self.status is None and "HTTP error" in self.summary

    @property
    def is_about_token(self) -> bool:
        """Whether it was the request for an access token that failed, and not a request to the store."""
        return "token request" in self.summary


def client_options() -> "ClientConfig":
    return {
        "allow_http": True,  # Only an endpoint that the user has given can be a plain one.
        "connect_timeout": timedelta(seconds=5),
        "read_timeout": timedelta(seconds=30),
        "timeout": timedelta(hours=1),  # The default would cut off a part on a slow link.
    }


def retry_config() -> "RetryConfig":
    """Return few and quick retries. The pool retries for longer, and meanwhile reports the cause."""
    return {"max_retries": 2}
