"""Making a real package, once imported, call seqmix's functions. Its classes stay, and call those in turn."""

import functools
import importlib
import inspect
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from seqmix.compat import catalog

Function = Callable[..., Any]
# fla's kernels for these are faster than seqmix's PyTorch code, but need a GPU.
_ONLY_ON_A_CPU = {"l2norm", "rms_norm", "rotary_embedding", "fused_kda_gate"}
_NEVER = {"build_cp_context"}  # fla's other operators need its own context
_OLDEST_FLA = 0, 2  # earlier ones put the heads before the time


def swap(package: str) -> str:
    """Returns what was done."""
    version = tuple(map(int, re.findall(r"\d+", getattr(sys.modules[package], "__version__", "0"))))
    if package == "fla" and version < _OLDEST_FLA:
        warnings.warn(
            message := "this fla is head-first, and is left as it is: see seqmix.compat.fla_2024", stacklevel=2
        )
        return message
    replacements: dict[int, Function] = {}
    swapped = set()
    for theirs, ours, on_a_cpu in _pairs(package):
        if not hasattr(theirs, "on_seqmix"):
            replacements.setdefault(id(theirs), _replacement(theirs, ours, on_a_cpu))
        swapped.add(ours.__name__)
    for names in [vars(module) for module in list(sys.modules.values()) if inspect.ismodule(module)]:
        names.update({name: replacements[id(x)] for name, x in list(names.items()) if id(x) in replacements})
    if package == "fla":
        _serve_losses()
    return f"the installed package stays, with seqmix's {', '.join(sorted(swapped))}"


def _pairs(package: str) -> list[tuple[Function, Function, bool]]:
    """(theirs, ours, whether only on a CPU) for each function that both have."""
    wanted = {name: catalog.contents(name) for name in catalog.MODULES if name.partition(".")[0] == package}
    portable = importlib.import_module("seqmix.compat.fla.portable")
    if package == "fla":
        wanted["fla.modules.activations"] = {"swiglu": portable.swiglu, "swiglu_linear": portable.swiglu_linear}
    found: list[tuple[Function, Function, bool]] = []
    for place, functions in wanted.items():
        try:
            module = importlib.import_module(place)
        except ImportError:  # its modules move between versions
            continue
        for name, ours in functions.items():
            if inspect.isfunction(ours) and name not in _NEVER and callable(theirs := getattr(module, name, None)):
                found.append((theirs, ours, name in _ONLY_ON_A_CPU or ours.__module__ == portable.__name__))
    return found


def _replacement(theirs: Function, ours: Function, on_a_cpu: bool) -> Function:
    """Positions differ between versions, so arguments go on under the names that the installed one gives them."""
    # `SomeFunction.apply` has no signature, and takes the arguments of its `forward` by position.
    is_apply = getattr(theirs, "__name__", "") == "apply" and inspect.isclass(getattr(theirs, "__self__", None))
    parameters = {} if is_apply else inspect.signature(theirs).parameters
    names = [name for name, x in parameters.items() if x.kind is x.POSITIONAL_OR_KEYWORD]
    defaults = {"head_first": True} if getattr(parameters.get("head_first"), "default", None) is True else {}

    @functools.wraps(theirs, updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if on_a_cpu and not _is_on_a_cpu(*args, *kwargs.values()):
            return theirs(*args, **kwargs)
        if len(args) > len(names):
            return ours(*args, **kwargs)
        return ours(**defaults | dict(zip(names, args)) | kwargs)

    vars(replacement)["on_seqmix"] = True
    return replacement


def _is_on_a_cpu(*arguments: Any) -> bool:
    return all(x.is_cpu for x in arguments if isinstance(x, Tensor))


def _serve_losses() -> None:
    for name, ours in importlib.import_module("seqmix.compat.fla.portable").LOSSES.items():
        loss = getattr(sys.modules.get("fla.modules"), name, None)
        if loss is not None and not hasattr(loss.forward, "on_seqmix"):
            loss.forward = _replacement(loss.forward, ours, on_a_cpu=True)
