"""`attn_implementation="seqmix"`, which means transformers' default and then `enable`: never attention alone."""

import functools
import importlib
import importlib.util
from typing import Any

import seqmix
from seqmix.runtime import private

_NAME, _WANTED = "seqmix", "_seqmix_wanted"
_OLDEST = 5, 17


def accept_in_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        return
    if private.version_of(importlib.import_module("transformers").__version__) >= _OLDEST:
        _accept(importlib.import_module("transformers.modeling_utils").PreTrainedModel)


@functools.cache
def _accept(base: Any) -> None:
    """`base` is transformers' `PreTrainedModel`."""
    choose, finish, load = base.get_correct_attn_implementation, base.post_init, base.from_pretrained.__func__

    @functools.wraps(choose)
    def choose_or_enable(self: Any, requested_attention: str | None, is_init_check: bool = False) -> str:
        if requested_attention != _NAME:
            return choose(self, requested_attention, is_init_check)
        if is_init_check:
            vars(self)[_WANTED] = True
        else:
            seqmix.hf.enable(self)
        return choose(self, None, is_init_check)

    @functools.wraps(finish)
    def finish_and_enable(self: Any) -> None:
        finish(self)
        if vars(self).get(_WANTED):
            is_loading = self.device.type == "meta"  # so there is nothing to verify yet
            seqmix.hf.enable(self, verify=False if is_loading else None)
            vars(self)[_WANTED] = is_loading

    @functools.wraps(load)
    def load_and_enable(kind: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = load(kind, *args, **kwargs)
        model: Any = loaded[0] if isinstance(loaded, tuple) else loaded
        if model.__dict__.pop(_WANTED, False):
            seqmix.hf.enable(model)
        return loaded

    base.get_correct_attn_implementation, base.post_init = choose_or_enable, finish_and_enable
    base.from_pretrained = classmethod(load_and_enable)
