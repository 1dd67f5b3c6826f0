"""The import hook of `seqmix.compat.install`.

Every Python process that a program starts loads this. So it imports nothing but the standard library until one of the
packages is imported, and keeps its settings in the environment.
"""

import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

WITHOUT = "SEQMIX_COMPAT_WITHOUT"
# For each module that marks a distribution: the distribution's name, and the version whose interface seqmix follows.
DISTRIBUTIONS = {
    "flash_attn": ("flash-attn", "2.8.2"),
    "flash_attn.cute": ("flash-attn-4", "4.0.0"),
    "flash_attn_interface": ("flash-attn-3", "3.0.0"),
    "causal_conv1d": ("causal-conv1d", "1.7.0"),
    "accelerated_scan": ("accelerated-scan", "0.3.1"),
    "mamba_ssm": ("mamba-ssm", "2.3.0"),
    "fla": ("flash-linear-attention", "0.6.2"),
}
PACKAGES = tuple(name for name in DISTRIBUTIONS if "." not in name)
# Packages that come with another, and so stand in only beside it.
_COMPANIONS = {"flash_attn_2_cuda": "flash_attn", "flash_attn_3": "flash_attn_interface"}
Run = Callable[[ModuleType], None]
_importing: list[str] = []


def version_of(module: str) -> str:
    """It says whose it is, and its first three parts are still plain numbers."""
    return f"{DISTRIBUTIONS[module][1]}.post0+seqmix"


def active_finder() -> Any:
    """This file is also imported as a part of seqmix, so the class may be another copy of `Finder`."""
    return next((finder for finder in sys.meta_path if hasattr(finder, "stands_in_for")), None)


def activate() -> Any:
    if active_finder() is None:
        sys.meta_path.insert(0, Finder())
    return active_finder()


class Finder:
    def __init__(self) -> None:
        self.hidden: set[str] = set()
        self.around: dict[str, Callable[[Run, ModuleType], None]] = {
            "transformers.utils.import_utils": self._then_announce,
            "transformers.modeling_utils": _then_accept_name,
            "xformers.ops.fmha.flash": self._without_flash_attn,
        }

    def serves(self, package: str) -> bool:
        if package in _COMPANIONS:
            return self.stands_in_for(_COMPANIONS[package])
        is_wanted = package in PACKAGES and package not in (*self.hidden, *os.environ.get(WITHOUT, "").split(","))
        return is_wanted and _has_seqmix()

    def real_spec(self, name: str, path: Any = None) -> ModuleSpec | None:
        """What Python would find without this hook."""
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        return next((spec for finder in finders if (spec := finder.find_spec(name, path)) is not None), None)

    def stands_in_for(self, name: str) -> bool:
        """`name` is a package, or a module right below one. A folder that only has the name does not count."""
        package = name.partition(".")[0]
        if (module := sys.modules.get(package)) is not None:
            is_ours, path = hasattr(module, "_seqmix_stand_in"), getattr(module, "__path__", None)
        else:
            spec = self.real_spec(package)
            is_ours, path = _is_absent(spec), spec and spec.submodule_search_locations
        return self.serves(package) and is_ours and (name == package or _is_absent(self.real_spec(name, path or [])))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if name not in self.around and not self.serves(package):
            return None
        spec = self.real_spec(name, path)
        is_known = name in self.around or name == package or name in _of_seqmix("catalog").MODULES
        if is_known and spec is not None and not _is_absent(spec):
            spec.loader = _Wrapped(spec.loader, self.around.get(name, _then_swap))  # type: ignore[assignment]
            return spec
        if not is_known or name in self.around:
            return None
        if name != package and not hasattr(sys.modules.get(name.rpartition(".")[0]), "_seqmix_stand_in"):
            return None  # an installed package gets no further modules
        return _stand_in_spec(name, list(spec.submodule_search_locations or ()) if spec else [])

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Only a question by name finds a stand-in. pip, and whatever else lists the environment, finds none."""
        wanted = (getattr(context, "name", None) or "").lower().replace("_", "-")
        for module, (name, _) in DISTRIBUTIONS.items():
            if name == wanted and context.path is sys.path and self.stands_in_for(module):
                yield _distribution(name, version_of(module))

    def announce(self) -> None:
        """transformers also looks the packages up in its own list of the environment, and remembers its answers."""
        found = vars(sys.modules.get("transformers.utils.import_utils", os))
        for name, check in found.items():
            if name.startswith("is_") and hasattr(check, "cache_clear"):
                check.cache_clear()
        mapping = found.get("_package_distribution_mapping", lambda: found.get("PACKAGE_DISTRIBUTION_MAPPING", {}))()
        for module, (name, _) in DISTRIBUTIONS.items():
            if self.stands_in_for(module) and name not in mapping.get(package := module.partition(".")[0], []):
                mapping[package] = [*mapping.get(package, []), name]

    def _then_announce(self, run: Run, module: ModuleType) -> None:
        run(module)
        self.announce()

    def _without_flash_attn(self, run: Run, module: ModuleType) -> None:
        """xformers would call flash-attn's compiled module, and has a way of its own where there is none."""
        if not self.stands_in_for("flash_attn"):
            return run(module)
        imported = {name: sys.modules.pop(name) for name in list(sys.modules) if name == "flash_attn"}
        self.hidden.add("flash_attn")
        try:
            return run(module)
        finally:
            self.hidden.remove("flash_attn")
            sys.modules.update(imported)


def _has_seqmix() -> bool:
    """A program may start the interpreter of another environment."""
    return "seqmix" in sys.modules or importlib.util.find_spec("seqmix") is not None


def _is_absent(spec: ModuleSpec | None) -> bool:
    return spec is None or spec.origin is None


def _of_seqmix(name: str) -> Any:
    return importlib.import_module(f"seqmix.compat.{name}")


def _distribution(name: str, version: str) -> Any:
    from importlib.metadata import Distribution

    class StandIn(Distribution):
        def read_text(self, filename: str) -> str | None:
            summary = "seqmix standing in for this package"
            return f"Name: {name}\nVersion: {version}\nSummary: {summary}\n" if filename == "METADATA" else None

        def locate_file(self, path: Any) -> Any:
            return os.path.join(os.path.dirname(__file__), path)

    return StandIn()


def _stand_in_spec(name: str, folders: list[str]) -> ModuleSpec:
    """`folders` may hold installed modules below it, as FlashAttention-4's lie below `flash_attn`."""
    spec = ModuleSpec(name, _StandIn(), origin=__file__)  # type: ignore[arg-type]
    spec.submodule_search_locations, spec.has_location = folders, True
    return spec


class _StandIn:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["_seqmix_stand_in"] = True
        if module.__name__ in DISTRIBUTIONS:
            vars(module)["__version__"] = version_of(module.__name__)
        _of_seqmix("catalog").fill(module)


class _Wrapped:
    """A real module's loader, with `around(run, module)` in place of running the module."""

    def __init__(self, loader: Any, around: Callable[[Run, ModuleType], None]) -> None:
        self.loader, self.around = loader, around

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.around(self.loader.exec_module, module)


def _then_swap(run: Run, module: ModuleType) -> None:
    """Modules that a package imports itself are swapped once it is whole."""
    name, package = module.__name__, module.__name__.partition(".")[0]
    _importing.append(package)
    try:
        run(module)
    except (ImportError, OSError) as error:  # as where its compiled part is missing, or was built for another PyTorch
        if name not in PACKAGES:
            raise
        warnings.warn(f"seqmix stands in for {name}, as the installed one cannot be imported: {error}", stacklevel=2)
        for own in [own for own in sys.modules if own.startswith(f"{name}.")]:
            del sys.modules[own]
        sys.modules[name] = importlib.util.module_from_spec(_stand_in_spec(name, []))
        _StandIn().exec_module(sys.modules[name])
        return
    finally:
        _importing.remove(package)
    if package not in _importing:
        _of_seqmix("swapping").swap(package)


def _then_accept_name(run: Run, module: ModuleType) -> None:
    """So that a config may ask for `attn_implementation="seqmix"`."""
    run(module)
    if _has_seqmix():
        importlib.import_module("seqmix.hf.by_name").accept_in_transformers()
