"""Other libraries' functions, under their names and signatures. Each only translates its arguments for seqmix."""

import importlib
from types import ModuleType

from seqmix.compat.installing import install

__all__ = ["install"]


def __getattr__(name: str) -> ModuleType:
    """The modules load at first use."""
    if name in "accelerated_scan causal_conv1d fla fla_2024 flash_attn flash_attn_3 flash_attn_4 mamba_ssm".split():
        return importlib.import_module(f"seqmix.compat.{name}")
    raise AttributeError(f"module 'seqmix.compat' has no attribute {name!r}")
