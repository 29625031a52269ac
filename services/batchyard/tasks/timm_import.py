"""Lets timm be imported where torchvision is not installed.

timm's networks need only torch, but it imports torchvision for its data loaders. torchvision is tied to one
version and one build of torch, and where it is installed, transformers imports it in every process.
"""

import builtins
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn


@cache
def spare_timm_torchvision() -> None:
    """No other package sees a difference: only timm's own `import` statements are answered otherwise."""
    if not find_spec("torchvision"):
        sys.meta_path.insert(0, _Finder())


class _Absent(type):
    """Stands for torchvision and all that is in it. It can be named and inherited from, but not used."""

    def __getattr__(cls, name: str) -> "_Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Absent(name, (), {})

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise ImportError(f"timm's {cls.__name__} needs torchvision, which is not installed")


def _import(name: str, *arguments: Any, **options: Any) -> Any:
    if name.partition(".")[0] == "torchvision":
        return _Absent("torchvision", (), {})
    return builtins.__import__(name, *arguments, **options)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("timm.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
        super().exec_module(module)
