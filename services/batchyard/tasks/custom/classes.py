"""Imports a user's classes.

Each revision's folder becomes a package of its own. So two models may both have a `model.py` and a
`helpers.py`, and a new revision reads its code afresh.
"""

import builtins
import hashlib
import importlib
import importlib.util
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TypeGuard, TypeVar

from batchyard.engines.libraries import link_torch
from batchyard.errors import LoadError
from batchyard.tasks.checkpoints.timm_import import stub_torchvision_for_timm

T = TypeVar("T")

_PREFIX = "batchyard_source_"

_users = Counter[str]()
_counting = threading.RLock()


def find_class(reference: str, base: type[T], folder: Path, revision: str) -> type[T]:
    """The class that `module:Class` names, in the folder or else among the installed packages."""
    module_name, _, class_name = reference.partition(":")
    name = module_name
    stub_torchvision_for_timm()
    if _holds(folder, module_name):
        name = f"{_package(folder, revision)}.{module_name}"
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise LoadError(f"{reference} imports {error.name}, which is not installed") from error
        if module_name.endswith(".py"):
            raise LoadError(f"{reference}: leave out the .py") from None
        file = f"{module_name.replace('.', '/')}.py"
        raise LoadError(f"{reference}: the source has no {file}, and no such module is installed") from None
    found = getattr(module, class_name, None)
    if found is None:
        kin = [name for name, each in vars(module).items() if _extends(each, base) and each is not base]
        hint = f": it has {', '.join(kin[:5])}" if kin else ""
        raise LoadError(f"{reference}: the module {module_name} has no class {class_name}{hint}")
    if not _extends(found, base):
        raise LoadError(f"{reference} must be a subclass of batchyard.{base.__name__}")
    _check_arguments(reference, found, base)
    return found


def _extends(found: object, base: type[T]) -> TypeGuard[type[T]]:
    return isinstance(found, type) and issubclass(found, base)


def _check_arguments(reference: str, found: type, base: type) -> None:
    """Python's own error would come from a line of ours, and name no argument."""
    for name in ("__init__", "preprocess", "postprocess", "predict"):
        method = inspect.getattr_static(found, name, None)
        if name in vars(base) and inspect.isfunction(method):
            wanted = list(inspect.signature(vars(base)[name]).parameters)
            try:
                inspect.signature(method, follow_wrapped=False).bind(*wanted)
            except TypeError:
                raise LoadError(f"{reference} must define {name}({', '.join(wanted)})") from None


@contextmanager
def in_use(revision: str) -> Iterator[None]:
    """After the last use the revision's modules go, with whatever they hold, and are read anew if needed."""
    with _counting:
        _users[revision] += 1
    try:
        yield
    finally:
        with _counting:
            _users[revision] -= 1
            if not _users[revision]:
                del _users[revision]
                for name in [name for name in list(sys.modules) if name.startswith(f"{_PREFIX}{revision}_")]:
                    del sys.modules[name]


def _holds(folder: Path, module: str) -> bool:
    """Whether the module is the folder's own, and not an installed one."""
    top = module.partition(".")[0]
    if (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file():
        return True
    # As in Python itself, a plain folder (a checkpoint's onnx/, say) hides no installed package.
    return (folder / top).is_dir() and top not in sys.modules and not importlib.util.find_spec(top)


def _package(folder: Path, revision: str) -> str:
    """Makes the folder importable, and returns its name as a package."""
    name = f"{_PREFIX}{revision}_{hashlib.sha256(bytes(folder)).hexdigest()[:8]}"
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    importlib.invalidate_caches()
    return name


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "torch._C":  # an author's `import torch` would pause the other models as it links
            link_torch()
        spec = PathFinder.find_spec(name, path) if name.startswith(_PREFIX) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Never uses bytecode: writing it would change the source, and it can hide a quick edit."""
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        """Gives the module an `import` that looks among its siblings first, leaving `sys.path` alone."""
        package = self.name.partition(".")[0]
        folder = Path(sys.modules[package].__path__[0])
        is_sibling: dict[str, bool] = {}  # an import inside `predict` runs on every batch

        def import_(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            if not level and name not in is_sibling:
                is_sibling[name] = _holds(folder, name)
            if level or not is_sibling[name]:
                return builtins.__import__(name, globals, locals, fromlist, level)
            found = builtins.__import__(f"{package}.{name}", globals, locals, fromlist)
            return found if fromlist else sys.modules[f"{package}.{name.partition('.')[0]}"]

        vars(module)["__builtins__"] = {**vars(builtins), "__import__": import_}
        super().exec_module(module)


_FINDER = _Finder()
