"""Ragged batches for the steps: prefills beside decodes, on pools and paged caches."""

from itertools import pairwise

import pytest
import torch

import seqmix
from seqmix.verify import oracle

# A prefill, a decode, an empty sequence, padding, and a prefill from zero. Two tokens at each end are in no sequence.
LONG, SHORT = [2, 202, 203, 203, 240, 368], [2, 6, 7, 7, 9, 12]
RECURRENT = {
    "conv": lambda make, n, **more: make.causal_conv((1, n, 40), dilation=2, **more),
    "gdn": lambda make, n, **more: make.delta_rule(1, n, (1, 2), (96, 136), formula="softplus", **more),
    "kda": lambda make, n, **more: make.delta_rule(1, n, (1, 1), (32, 32), gate="channel", **more),
    "mamba": lambda make, n, **more: make.linear_attention(1, n, (1, 3), (32, 80), gate="dt", skip="head", **more),
    "selective": lambda make, n, **more: make.selective_scan((1, n, 6), 4, groups=2, **more),
    "gla": lambda make, n, **more: make.linear_attention(1, n, (1, 1), (32, 32), gate="channel", beta=False, **more),
}
over_recurrent = pytest.mark.parametrize("kind", RECURRENT)


def doubled(arguments):
    return {n: x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for n, x in arguments.items()}


class Served:
    """A packed case, and a transposed pool of NaN that holds its first two initial states in slots 3 and 1."""

    def __init__(self, target, kind, bounds, dtype=torch.float32):
        self.target, self.bounds = target, bounds
        self.case = RECURRENT[kind](target.make, bounds[-1] + 2, state=True, bounds=bounds)
        self.initial = self.case["initial_state"].to(dtype)
        self.initial[4] = 0
        self.pool = self.initial.new_full((16, *self.initial.mT.shape[1:]), torch.nan).mT
        self.pool[[3, 1]] = self.initial[:2]

    def step(self, padding_slot=-1, **places):
        given = {n: x for n, x in self.case.arguments.items() if n not in ("initial_state", "return_state")}
        places = dict(slots=[0, 1, 0, -1, 2], initial_slots=[3, 1, 0, 3, -1]) | places
        given |= {name: torch.as_tensor(x, device=self.target.device) for name, x in places.items()}
        return getattr(seqmix, f"{self.case.operator}_step")(
            **given, state=self.pool, padding_slot=padding_slot, backend=self.target.backend
        )

    def definition(self, sequence, count=None):
        start, end = self.bounds[sequence : sequence + 2]
        own = {n: x[:, start:end][:, :count] for n, x in self.case.floats.items() if x.dim() > 2}
        own |= dict(initial_state=self.initial[sequence, None], cu_seqlens=None)
        return getattr(oracle, self.case.operator)(**doubled(self.case.arguments | own))

    def check(self, out, stored):
        """`stored` maps each slot that was written to its sequence and count."""
        expected = torch.zeros_like(out, dtype=torch.float64)
        for sequence in (0, 1, 4):
            expected[:, self.bounds[sequence] : self.bounds[sequence + 1]] = self.definition(sequence)[0]
        self.target.close(out, expected)
        assert (out[expected == 0] == 0).all()
        for slot, place in stored.items():
            self.target.close(self.pool[slot], self.definition(*place)[1][0])
        assert torch.equal(self.pool[3], self.initial[0])
        assert self.pool[[n for n in range(16) if n not in (3, *stored)]].isnan().all()


LAST = {0: (0,), 1: (1,), 2: (4,)}


class Paged:
    """Sequences of 384 keys. A shuffled cache holds each one's first `lengths`, and NaN elsewhere."""

    def __init__(self, target, queries, lengths, page_size, **options):
        self.target, self.queries, self.lengths = target, queries, lengths
        self.case = target.make.attention(len(queries), (384, 384), (4, 2), causal=True, return_lse=True, **options)
        order = torch.randperm(len(queries) * 384 // page_size, device=target.device)
        self.bounds = torch.tensor([1, *queries]).cumsum(0).tolist()
        self.given = {n: x for n, x in self.case.arguments.items() if n != "cu_seqlens_k"}
        for name in "qkv":
            parts = [x[n : n + count] for x, n, count in zip(self.case[name], lengths, queries)]
            self.given[name] = torch.cat([parts[0].new_full((1, *parts[0].shape[1:]), torch.nan), *parts])[None]
        for name in "kv":
            cache = self.case[name].clone()
            for own, n in zip(cache, lengths):
                own[n:] = torch.nan
            self.given[f"{name}_cache"] = cache.view(-1, page_size, *cache.shape[2:])[order]
        table = order.argsort().view(len(queries), -1).int()
        self.given |= {"slots": table[:, 0]} if page_size == 384 else {"pages": table}
        self.given |= dict(lengths=table.new_tensor(lengths), cu_seqlens=table.new_tensor(self.bounds))

    def step(self, **changes):
        return seqmix.attention_step(**self.given | {"backend": self.target.backend} | changes)

    def check(self, out, lse, start=0):
        assert (out[:, 0] == 0).all()
        for i, ((first, end), n) in enumerate(zip(pairwise(self.bounds), self.lengths)):
            own = {name: self.case[name][i, None, n if name == "q" else start : n + end - first] for name in "qkv"}
            if "key_mask" in self.given:
                own["key_mask"] = self.given["key_mask"][i, None, start : n + end - first]
            want_out, want_lse = oracle.attention(**doubled(self.case.arguments | own))
            self.target.close(out[:, first:end], want_out)
            self.target.close(lse[..., first:end], want_lse)
