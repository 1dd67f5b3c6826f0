"""Importing another package's name: as a module made from the catalog, or as the real one with functions swapped."""

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from seqmix.compat import catalog, swapping

FOLDER = Path(__file__).resolve().parent / "stand_ins"
STANDING_IN: set[str] = set()


def stand_in(package: str) -> None:
    """Called by a module in FOLDER while it is imported, to put the package in its place."""
    if package in catalog.KEPT and (spec := real_spec(package)) is not None:
        _load(spec)
        swapping.swap(package)
        return
    if not STANDING_IN:
        sys.meta_path.insert(0, _Importer())
    STANDING_IN.add(package)
    _load(_spec(package))


def real_spec(package: str) -> ModuleSpec | None:
    """Also of an editable installation. A folder that only has the name does not count."""
    path = [entry for entry in sys.path if Path(entry).resolve() != FOLDER]
    for finder in sys.meta_path:
        if not isinstance(finder, _Importer):
            spec = finder.find_spec(package, path if finder is PathFinder else None)
            if spec is not None and spec.origin is not None and Path(spec.origin).resolve().parent != FOLDER:
                return spec
    return None


def _load(spec: Any) -> None:
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _spec(name: str) -> ModuleSpec:
    return ModuleSpec(name, _Importer(), origin=str(FOLDER), is_package=True)


def _lacking(name: str) -> str:
    package = name.partition(".")[0]
    return f"seqmix stands in for {package} here and has no {name}. seqmix's docs/migrating.md lists what it has."


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Every module counts as a package, so `from module import name` ends here too if the name is lacking."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in STANDING_IN:
            return None
        if name not in catalog.MODULES:
            # Under the lacking name itself, Python would replace this error with a plainer one.
            raise ModuleNotFoundError(_lacking(name), name=name.rpartition(".")[0])
        return _spec(name)

    def exec_module(self, module: ModuleType) -> None:
        def attribute(name: str) -> ModuleType:
            if (child := f"{module.__name__}.{name}") in catalog.MODULES:
                return importlib.import_module(child)
            raise AttributeError(_lacking(child))

        vars(module).update(catalog.contents(module.__name__), __getattr__=attribute)
        if module.__name__ in catalog.VERSIONS:
            vars(module)["__version__"] = catalog.VERSIONS[module.__name__]
