"""Finding which of seqmix's gated norms a model's own is."""

import copy
import inspect
from itertools import product
from typing import Any

import torch

from seqmix.hf import methods
from seqmix.hf.recurrent import NormForm
from seqmix.ops.norm import reference
from seqmix.runtime import private


def form_of(module: Any) -> NormForm | None:
    """Norms of one name differ, for instance in adding 1 to their weight. So try this one, with a weight of our own."""
    forward = methods.function_of(module, "forward")
    if forward is None or not hasattr(module, "variance_epsilon") or list(private.members(module)[1]) != ["weight"]:
        return None
    if list(inspect.signature(forward).parameters)[1:] != ["hidden_states", "gate"] or module.weight.dim() != 1:
        return None
    size = len(module.weight)
    group_size = getattr(module, "group_size", None) or size // getattr(module, "n_groups", 1)
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        weight, x, gate = torch.randn(3, 1, 2, size, generator=torch.Generator().manual_seed(0)).float()
        trial = copy.copy(module)
        private.set_members(trial, private.members(module)[0], {"weight": weight[0, 0]})
        theirs = forward(trial, x, gate)
        for options in product(("silu", "sigmoid"), (None, group_size), (True, False)):
            form = NormForm(*options)
            ours = reference.gated_rms_norm(x, gate, weight[0, 0], eps=module.variance_epsilon, **form._asdict())
            if torch.allclose(theirs, ours, rtol=1e-4, atol=1e-5):
                return form
    return None
