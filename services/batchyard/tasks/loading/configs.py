"""Turns a revision and the process's settings into the arguments that the engines and the store take."""

import dataclasses
from pathlib import Path

from batchyard.engines.interface import Recipe
from batchyard.engines.selection import EngineConfig
from batchyard.messages import Revision
from batchyard.settings import Settings
from batchyard.sources.store import DiskStore
from batchyard.system import hardware
from batchyard.tasks.base.model import BuiltinModel
from batchyard.tasks.finetunes.encoder import SharedEncoder
from batchyard.tasks.finetunes.member import Member


def engine_config_for(
    revision: Revision, model: type[BuiltinModel], path: Path, device: str, settings: Settings
) -> EngineConfig:
    return EngineConfig(
        revision.model,
        Recipe(model.networks, path, revision.trust_remote_code, ("batchyard.tasks.networks",)),
        device,
        model.engine_for(revision.engine),
        revision.precision,
        settings.threads or hardware.usable_cpus(),
        disk_store(settings),
        settings.max_memory,
    )


def encoder_config_for(revision: Revision, member: Member, device: str, settings: Settings) -> EngineConfig:
    config = engine_config_for(revision, SharedEncoder, member.encoder_folder, device, settings)
    return dataclasses.replace(config, name=f"the base {revision.base or revision.source}")


def disk_store(settings: Settings) -> DiskStore:
    return DiskStore(settings.cache_dir.absolute(), int(settings.max_downloads or 0) or None)
