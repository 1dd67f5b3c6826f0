"""Whether a function is still transformers' own. The switch never takes a call from code that it does not know.

Libraries for sequence parallelism put their attention under a stock name, or patch a function that stock attention
calls, and may do so at any time. So attention asks at every call, and a compiled graph is guarded on the answer.
"""

import sys
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F

from seqmix.runtime import private

_FLASH = "flash_attention_forward"
_FLASH_CALLS = (
    ("transformers.integrations.flash_attention", "_flash_attention_forward"),
    *(("transformers.modeling_flash_attention_utils", name) for name in ("_flash_fn", "_flash_varlen_fn")),
    *(("flash_attn", name) for name in ("flash_attn_func", "flash_attn_varlen_func")),
)
# For each implementation that seqmix knows: its function's name, and the (module, name) of those that it calls.
_ATTENTION: dict[str, tuple[str, tuple[tuple[str, str], ...]]] = {
    "eager": ("eager_attention_forward", ()),
    "sdpa": ("sdpa_attention_forward", (("transformers.integrations.sdpa_attention", "repeat_kv"),)),
    "flex_attention": (
        "flex_attention_forward",
        (("transformers.integrations.flex_attention", "compile_friendly_flex_attention"),),
    ),
    **{f"flash_attention_{version}": (_FLASH, _FLASH_CALLS) for version in (2, 3, 4)},
}
IMPLEMENTATIONS = tuple(_ATTENTION)
# `kernels` wraps the layers for which transformers' hub has kernels.
_KNOWN_PACKAGES = "transformers torch typing_extensions kernels seqmix flash_attn flash_attn_interface".split()


def is_stock(function: Any, name: str = "") -> bool:
    """Whether only known code runs when `function` is called, and if `name` is given, whether it has that one."""
    return isinstance(function, FunctionType) and _is_stock(function, name)


@torch.compiler.assume_constant_result
def _is_stock(function: Any, name: str) -> bool:
    # `functools.wraps` copies a function's name and module, but not its globals.
    while isinstance(function, FunctionType):
        package = function.__globals__.get("__name__", "").partition(".")[0]
        if package not in _KNOWN_PACKAGES and not _is_models_own(function):
            return False
        if not hasattr(function, "__wrapped__"):
            return name in ("", function.__code__.co_name)
        function = function.__wrapped__
    return False


def _is_models_own(function: Any) -> bool:
    """Remote code is a model's own, like the modelling files in transformers."""
    return function.__globals__.get("__name__", "").startswith("transformers_modules.")


def is_stock_attention(implementation: str, function: Any) -> bool:
    """Whether calling `function` would compute what transformers' `implementation` does."""
    if implementation not in _ATTENTION:
        return False
    name, calls = _ATTENTION[implementation]
    # Some models name their eager attention otherwise, or import another model's.
    if not is_stock(function, "" if implementation == "eager" else name):
        return False
    for module, called in calls:
        if (inner := getattr(sys.modules.get(module), called, None)) is not None and not is_stock(inner):
            return False
    if implementation == "sdpa" and F.scaled_dot_product_attention is not private.scaled_dot_product_attention:
        return False
    return not private.has_foreign_function_mode()


def implementation_of(module: Any) -> str | None:
    return getattr(getattr(module, "config", None), "_attn_implementation", None)


def uses_stock_attention(implementation: str | None) -> bool:
    """Whether both of transformers' tables, of attention and of masks, still have their own functions for it."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    implementation = implementation or "eager"
    if implementation not in _ATTENTION or not is_stock(ALL_MASK_ATTENTION_FUNCTIONS[implementation]):
        return False
    return implementation == "eager" or is_stock_attention(implementation, ALL_ATTENTION_FUNCTIONS[implementation])
