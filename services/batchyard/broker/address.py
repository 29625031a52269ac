"""Where Redis is. redis-py and Celery read URLs differently, so ours is parsed once and spelt for each."""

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
    """A Unix socket, in place of the host and port."""
    db: int = 0
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tls: dict[str, Any] | None = None
    """The options of a `rediss://` connection, under redis-py's names."""

    @classmethod
    def parse(cls, url: str, password: str | None) -> Self:
        """A password in the URL goes over `password`."""
        try:
            if (scheme := urlsplit(url).scheme) not in ("redis", "rediss", "unix"):
                raise ValueError("it must start with redis://, rediss:// or unix://")
            parts = {"password": password, **parse_url(url)}
            parts.pop("connection_class", None)
            tls = _take_tls(parts) if scheme == "rediss" else None
            if unknown := parts.keys() - (cls.__dataclass_fields__.keys() - {"tls"}):
                raise ValueError(f"the option {min(unknown)!r} is not supported")
        except ValueError as error:
            raise SetupError(f"the Redis URL cannot be used: {error}") from None
        return cls(**parts, tls=tls)

    @property
    def celery_url(self) -> str:
        """Celery takes `tls` as a setting of its own."""
        user = (
            f"{quote(self.username or '', safe='')}:{quote(self.password, safe='')}@" if self.password else ""
        )
        if self.path:
            return f"redis+socket://{user}{self.path}?virtual_host={self.db}"
        return f"redis://{user}{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}/{self.db}"


def _take_tls(parts: dict[str, Any]) -> dict[str, Any]:
    """The server's certificate and name are always checked."""
    files = {option: parts.pop(option) for option in _TLS_FILES if option in parts}
    for option, path in files.items():
        if not Path(path).is_file():
            raise ValueError(f"{option} names {path}, which is no file")
    return files | {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
