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
    """Make timm's own imports of torchvision give a stub. No other package sees that stub."""
    if not find_spec("torchvision"):
        sys.meta_path.insert(0, _TimmFinder())


@cache
def enable_timm_in_transformers() -> None:
    """Tell transformers that timm is installed, which it denies when torchvision is missing.

    Call this inside `using_transformers`.
    """
    if find_spec("torchvision") or not find_spec("timm"):
        return
    stub_torchvision_for_timm()
    from transformers import utils

    utils.is_timm_available = utils.import_utils.is_timm_available = lambda: True
    backends = utils.import_utils.BACKENDS_MAPPING
    backends["timm"] = utils.is_timm_available, backends["timm"][1]
    # A custom model's code may have imported these modules before timm was enabled.
    for name in sys.modules.keys() & _IMPORTERS:
        import timm.data

        vars(sys.modules[name]).update(
            timm=timm,
            ImageNetInfo=timm.data.ImageNetInfo,
            infer_imagenet_subset=timm.data.infer_imagenet_subset,
        )


class _TorchvisionStub(type):
    """Stands in for torchvision and everything in it. It can be named and subclassed, but not called."""

    def __getattr__(cls, name: str) -> "_TorchvisionStub":
        if name.startswith("_"):
            raise AttributeError(name)
        return _TorchvisionStub(name, (), {})

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise ImportError(f"timm's {cls.__name__} needs torchvision, which is not installed")


def _import(name: str, *arguments: Any, **options: Any) -> Any:
    if name.partition(".")[0] == "torchvision":
        return _TorchvisionStub("torchvision", (), {})
    return builtins.__import__(name, *arguments, **options)


class _TimmFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("timm.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _TimmLoader(name, spec.loader.path)
        return spec


class _TimmLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
        super().exec_module(module)
