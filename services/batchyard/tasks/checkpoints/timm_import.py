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

_IMPORTERS = (
    "transformers.models.timm_backbone.modeling_timm_backbone",
    "transformers.models.timm_wrapper.configuration_timm_wrapper",
    "transformers.models.timm_wrapper.modeling_timm_wrapper",
)


@cache
def stub_torchvision_for_timm() -> None:
    """Only timm's own `import` statements are answered otherwise, so no other package sees a torchvision."""
    if not find_spec("torchvision"):
        sys.meta_path.insert(0, _Finder())


@cache
def enable_timm_in_transformers() -> None:
    """transformers takes timm for missing if torchvision is. Call it within `using_transformers`."""
    if find_spec("torchvision") or not find_spec("timm"):
        return
    stub_torchvision_for_timm()
    from transformers import utils

    utils.is_timm_available = utils.import_utils.is_timm_available = lambda: True
    backends = utils.import_utils.BACKENDS_MAPPING
    backends["timm"] = utils.is_timm_available, backends["timm"][1]
    for name in sys.modules.keys() & _IMPORTERS:  # imported earlier, by a custom model's code
        import timm.data

        vars(sys.modules[name]).update(
            timm=timm,
            ImageNetInfo=timm.data.ImageNetInfo,
            infer_imagenet_subset=timm.data.infer_imagenet_subset,
        )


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
