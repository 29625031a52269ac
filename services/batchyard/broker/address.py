"""The address of Redis.

redis-py and Celery read URLs differently, so the user's URL is parsed once and then written out for Celery.
"""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit

from redis.connection import parse_url

from batchyard.errors import SetupError

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


@dataclass(frozen=True)
class RedisAddress:
    host: str = "localhost"
    port: int = 6379
    path: str | None = None
    """The path of a Unix socket, which replaces the host and the port."""
    db: int = 0
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tls: dict[str, Any] | None = None
    """The options of a `rediss://` connection, under redis-py's names."""

    @classmethod
    def parse(cls, url: str, password: str | None) -> Self:
        """Parse a URL, or raise `SetupError`. A password in the URL takes precedence over `password`."""
        try:
            if (scheme := urlsplit(url).scheme) not in ("redis", "rediss", "unix"):
                raise ValueError("it must start with redis://, rediss:// or unix://")
            parts = {"password": password, **parse_url(url)}
            parts.pop("connection_class", None)
            tls = _pop_tls_options(parts) if scheme == "rediss" else None
            if unknown := parts.keys() - (cls.__dataclass_fields__.keys() - {"tls"}):
                raise ValueError(f"the option {min(unknown)!r} is not supported")
        except ValueError as error:
            raise SetupError(f"the Redis URL cannot be used: {error}") from None
        return cls(**parts, tls=tls)

    @property
    def celery_url(self) -> str:
        """The URL in Celery's form. It omits `tls`, which Celery takes as a separate setting."""
        user = (
            f"{quote(self.username or '', safe='')}:{quote(self.password, safe='')}@" if self.password else ""
        )
        if self.path:
            return f"redis+socket://{user}{self.path}?virtual_host={self.db}"
        return f"redis://{user}{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}/{self.db}"


def _pop_tls_options(parts: dict[str, Any]) -> dict[str, Any]:
    """Remove and return a parsed URL's TLS options. The server's certificate and name are always checked."""
    files = {option: parts.pop(option) for option in _TLS_FILES if option in parts}
    for option, path in files.items():
        if not Path(path).is_file():
            raise ValueError(f"{option} names {path}, which is no file")
    return files | {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
