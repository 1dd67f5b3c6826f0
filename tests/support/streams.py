"""Sequences of a recurrence that a test feeds to its step piece by piece."""

from itertools import accumulate

import torch

import seqmix
from seqmix.verify import oracle
from tests.support.serving import doubled

# `size` is that of a head's keys and values.
KINDS = {
    "gdn": lambda make, b, n, size: make.delta_rule(b, n, (1, 2), (size, size), formula="softplus"),
    "kda": lambda make, b, n, size: make.delta_rule(b, n, (1, 1), (size, size), gate="channel", formula="softplus"),
    "mamba": lambda make, b, n, size: make.linear_attention(b, n, (1, 3), (size, 40), gate="dt", skip="head"),
    "delta": lambda make, b, n, size: make.delta_rule(b, n, (2, 2), (24, 136), gate=None),
    "gla": lambda make, b, n, size: make.linear_attention(b, n, (1, 1), (size, size), gate="channel", beta=False),
    "lightning": lambda make, b, n, size: make.linear_attention(b, n, (1, 1), (200, 24), gate="constant"),
    "gdn-wide": lambda make, b, n, size: make.delta_rule(b, n, (2, 4), (size, size), formula="softplus"),
    "kda-wide": lambda make, b, n, size: make.delta_rule(
        b, n, (4, 4), (size, size), gate="channel", formula="softplus"
    ),
    "mamba-wide": lambda make, b, n, size: make.linear_attention(b, n, (2, 6), (size, 64), gate="dt", skip="head"),
}


class Streams:
    """Sequence i lives in slot `slots[i]`. States and pending bytes share pages, as in an engine, and start as NaN."""

    def __init__(self, target, kind, count, length, *, size=32, deferred=True, pages=8, **layout):
        self.target, self.case = target, KINDS[kind](target.make, count, length, size)
        self.tokens = {name: x for name, x in self.case.floats.items() if x.dim() > 2}
        self.options = {n: x for n, x in self.case.arguments.items() if n not in ("initial_state", "return_state")}
        self.options["backend"] = target.backend
        (_, _, key_heads, keys), (_, _, heads, values) = self.case["q"].shape, self.case["v"].shape
        self.exact = {"deterministic": True} if layout.get("deterministic") else {}
        layout |= dict(dtype=target.dtype, channel_gates=kind in ("kda", "kda-wide", "gla"))
        state_bytes, size = 4 * heads * keys * values, seqmix.pending_bytes(key_heads, heads, keys, values, **layout)
        self.memory = torch.full((pages, state_bytes + size), 255, dtype=torch.uint8, device=target.device)
        self.state = self.memory[:, :state_bytes].view(torch.float32).view(pages, heads, values, keys).mT
        self.pools = {"state": self.state} | ({"pending": self.memory[:, state_bytes:]} if deferred else {})
        self.slots, self.done = [pages - 1 - i for i in range(count)], [0] * count
        self.out = torch.zeros_like(self.case["v"])

    def integers(self, values):
        return torch.tensor(values, device=self.target.device)

    def call(self, tokens, **places):
        places = {name: self.integers(x) if isinstance(x, list) else x for name, x in places.items()}
        step = getattr(seqmix, f"{self.case.operator}_step")
        return step(**self.options | tokens | self.pools | self.exact | {"slots": self.integers(self.slots)} | places)

    def feed(self, counts, kept=None, packed=False, **places):
        """So many tokens of each sequence. Those after the first `kept` are wrong drafts."""
        kept, packed = kept or counts, packed or len(set(counts)) > 1
        pieces = {
            name: [
                torch.cat([x[i, at : at + k], x[i - 1, : n - k]])
                for i, (at, n, k) in enumerate(zip(self.done, counts, kept))
            ]
            for name, x in self.tokens.items()
        }
        tokens = {name: torch.cat(x)[None] if packed else torch.stack(x) for name, x in pieces.items()}
        if packed:
            places["cu_seqlens"] = [0, *accumulate(counts)]
        if 0 in self.done:
            places.setdefault("initial_slots", [at > 0 for at in self.done])
        out = self.call(tokens, **places)
        for i, (own, k) in enumerate(zip(out[0].split(counts) if packed else out, kept)):
            self.out[i, self.done[i] : self.done[i] + k] = own[:k]
            self.done[i] += k
        return out

    def fold(self, **places):
        return self.call({name: x[:, :0] for name, x in self.tokens.items()}, fold=True, **places)

    def check(self, states=None):
        """The outputs so far are the definition's, or training's bit for bit. So are the plain `states`."""
        for i, done in enumerate(self.done):
            own = {name: x[i : i + 1, :done] for name, x in self.tokens.items()} | {"return_state": True}
            out, state = getattr(oracle, self.case.operator)(**doubled(self.case.arguments | own))
            self.target.close(self.out[i, :done], out[0])
            if states is not None:
                self.target.close(states[i], state[0])
        if self.exact:
            trained = self.case(backend=self.target.backend, deterministic=True, return_state=False)
            differing = [(self.out[i, :done] != trained[i, :done]).sum().item() for i, done in enumerate(self.done)]
            assert differing == [0] * len(self.done)
