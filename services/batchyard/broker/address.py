"""Where Redis is. redis-py and Celery read URLs differently, so ours is parsed once and spelt for each."""

from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, urlsplit

from redis.connection import parse_url

from batchyard.errors import SetupError


@dataclass(frozen=True)
class Address:
    host: str = "localhost"
    port: int = 6379
    path: str | None = None
    """A Unix socket, in place of the host and port."""
    db: int = 0
    username: str | None = None
    password: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, url: str, password: str | None) -> Self:
        """A password in the URL goes over `password`."""
        try:
            if urlsplit(url).scheme not in ("redis", "unix"):
                raise ValueError("it must start with redis:// or unix://")
            parts = {"password": password, **parse_url(url)}
            parts.pop("connection_class", None)
            if unknown := parts.keys() - cls.__dataclass_fields__.keys():
                raise ValueError(f"the option {min(unknown)!r} is not supported")
        except ValueError as error:
            raise SetupError(f"the Redis URL cannot be used: {error}") from None
        return cls(**parts)

    @property
    def celery_url(self) -> str:
        user = (
            f"{quote(self.username or '', safe='')}:{quote(self.password, safe='')}@" if self.password else ""
        )
        if self.path:
            return f"redis+socket://{user}{self.path}?virtual_host={self.db}"
        return f"redis://{user}{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}/{self.db}"
