"""The `BATCHYARD_*` environment variables. They are read once, at the entry point, and passed down."""

import os
import tempfile
from pathlib import Path
from typing import Literal, Self

from pydantic import (
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from batchyard.errors import SetupError

PREFIX = "BATCHYARD_"


def _cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batchyard"


def _shm_dir() -> Path:
    return Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())


class Settings(BaseSettings):
    """The settings of every program. The manual describes each of them, under its variable's name."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    redis_url: str = "redis://127.0.0.1:6379/0"
    redis_password: SecretStr | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"
    metrics_dir: Path | None = None

    dual_stack: bool = False
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)
    grpc_port: int | None = Field(None, ge=1, le=65535)
    grpc_connection_seconds: PositiveInt = 300
    max_body_bytes: PositiveInt = 64 * 2**20
    max_items: PositiveInt = 10_000
    max_queued_bytes: ByteSize = ByteSize(512 * 2**20)
    api_keys: SecretStr | None = None
    api_keys_file: Path | None = None
    replay: bool = True
    stuck_seconds: PositiveFloat = 30
    keep_alive_seconds: PositiveInt = 75
    lame_duck_seconds: NonNegativeInt = 0
    drain_seconds: PositiveInt = 25

    pool: str | None = None
    template: str = ""
    monitor_port: int | None = Field(None, ge=1, le=65535)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: PositiveInt | None = None
    max_models: PositiveInt | None = None
    max_memory: ByteSize | None = None
    load_seconds: PositiveFloat = 600
    shm_dir: Path = Field(default_factory=_shm_dir)
    shm_size: ByteSize = ByteSize(2**30)
    cache_dir: Path = Field(default_factory=_cache_dir)
    max_downloads: ByteSize | None = None
    packages: tuple[str, ...] = ()
    claims_dir: Path | None = None

    @field_validator("host")
    @classmethod
    def _add_ipv6(cls, host: str, info: ValidationInfo) -> str:
        """Widen the host. Pods are not simply given `::`, because images of 0.1.0 take that for IPv6 only."""
        return "::" if host == "0.0.0.0" and info.data.get("dual_stack") else host

    @property
    def redis(self) -> tuple[str, str | None]:
        """The Redis URL and password, which are the first two arguments of every broker client."""
        return self.redis_url, self.redis_password.get_secret_value() if self.redis_password else None

    @staticmethod
    def left_empty(*fields: str) -> list[str]:
        """Return the variables of these fields that are set but empty, as they are after `NAME=$MISSPELT`."""
        return [name for each in fields if os.environ.get(name := PREFIX + each.upper()) == ""]

    @classmethod
    def read(cls) -> Self:
        """Read the environment, or raise a `SetupError` that names each invalid variable."""
        try:
            return cls()
        except ValidationError as error:
            faults = (f"{PREFIX}{str(fault['loc'][0]).upper()}: {fault['msg']}" for fault in error.errors())
            raise SetupError("; ".join(faults)) from None
