"""Making a real package, once imported, call seqmix's functions. Its classes stay, and call those in turn.

A call that seqmix refuses has changed nothing, and goes to the package's own function.
"""

import functools
import importlib
import inspect
import logging
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqmix.compat import catalog

Function = Callable[..., Any]
# The packages' kernels for these are faster than seqmix's PyTorch code, but need a GPU.
_ONLY_ON_A_CPU = {"l2norm", "rms_norm", "rotary_embedding", "fused_kda_gate"}
_PLAIN_MODULES = "residual_norms", "rotary", "flash_attn.small", "fla.portable"
# These hold no kernel, or are what a package's own functions are built on.
_KEPT_MODULES = "references", "flash_attn.blocks", "flash_attn.padding", "mamba_ssm.models", "mamba_ssm.generation"
_KEPT_NAMES = {"all_gather", "build_cp_context", "convert_blockmask", "get_scheduler_metadata"}
_OLDEST_FLA = 0, 2  # earlier ones put the heads before the time
_log = logging.getLogger("seqmix.compat")


def swap(package: str) -> str:
    """In those of its modules that have been imported. Returns what was done."""
    version = tuple(map(int, re.findall(r"\d+", getattr(sys.modules[package], "__version__", "0"))))
    if package == "fla" and version < _OLDEST_FLA:
        message = "this fla is head-first, and is left as it is: see seqmix.compat.fla_2024"
        warnings.warn(message, stacklevel=2)
        return message
    replacements: dict[int, Function] = {}
    swapped = set()
    for theirs, ours, on_a_cpu in _pairs(package):
        if not hasattr(theirs, "on_seqmix"):
            replacements.setdefault(id(theirs), _replacement(theirs, ours, on_a_cpu))
        swapped.add(ours.__name__)
    for names in [vars(x) for x in list(sys.modules.values()) if inspect.ismodule(x)] if replacements else ():
        names.update({name: replacements[id(x)] for name, x in list(names.items()) if id(x) in replacements})
    if package == "fla":
        _serve_losses()
    return f"the installed package stays, with seqmix's {', '.join(sorted(swapped))}"


def _pairs(package: str) -> list[tuple[Function, Function, bool]]:
    """(theirs, ours, whether only on a CPU) for each function that both have."""
    loaded = [name for name in catalog.MODULES if name.partition(".")[0] == package and name in sys.modules]
    wanted = {name: catalog.contents(name) for name in loaded}
    if package == "fla" and "fla.modules.activations" in sys.modules:
        portable = importlib.import_module("seqmix.compat.fla.portable")
        wanted["fla.modules.activations"] = {"swiglu": portable.swiglu, "swiglu_linear": portable.swiglu_linear}
    found: list[tuple[Function, Function, bool]] = []
    for place, functions in wanted.items():
        for name, ours in functions.items():
            theirs, home = vars(sys.modules[place]).get(name), ours.__module__.removeprefix("seqmix.compat.")
            is_kept = name in _KEPT_NAMES or name.startswith("_") or home in _KEPT_MODULES or theirs is ours
            if inspect.isfunction(ours) and callable(theirs) and not is_kept:
                found.append((theirs, ours, name in _ONLY_ON_A_CPU or home in _PLAIN_MODULES))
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
        try:
            if len(args) > len(names):
                return ours(*args, **kwargs)
            return ours(**defaults | dict(zip(names, args)) | kwargs)
        except (TypeError, ValueError, NotImplementedError) as refusal:
            if not torch.compiler.is_compiling():
                _log.info("%s goes to the installed package: %s", ours.__name__, refusal)
            return theirs(*args, **kwargs)

    vars(replacement)["on_seqmix"] = True
    if not is_apply:  # for `getfullargspec`, which does not look through a wrapper
        vars(replacement)["__signature__"] = inspect.signature(theirs)
    return replacement


def _is_on_a_cpu(*arguments: Any) -> bool:
    return all(x.is_cpu for x in arguments if isinstance(x, Tensor))


def _serve_losses() -> None:
    for name, ours in importlib.import_module("seqmix.compat.fla.portable").LOSSES.items():
        loss = getattr(sys.modules.get("fla.modules"), name, None)
        if loss is not None and not hasattr(loss.forward, "on_seqmix"):
            loss.forward = _replacement(loss.forward, ours, on_a_cpu=True)
