"""Steps on deferred states in PyTorch, a sequence at a time. `seqmix.chunked.pending` describes a slot."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from seqmix.chunked.eager.inputs import Inputs
from seqmix.chunked.pending import CHUNK, Counts, array_of
from seqmix.chunked.problem import Problem, Step
from seqmix.runtime import fields
from seqmix.runtime.eager_slots import EagerBatch
from seqmix.runtime.precision import wide
from seqmix.runtime.slots import spelled_out

Forward = Callable[[Problem], list[Tensor]]
_FLOOR = -160.0  # of a log decay in base 2, as in the kernels


def step(p: Step, out: Tensor, forward: Forward) -> None:
    kind = _OpenChunk if p.exact else _Ring
    if p.deferral.fold:
        slots = spelled_out(p).pool.slots
        for number, slot in enumerate(range(len(out)) if slots is None else slots.tolist()):
            own = kind(p, number, slot if slot < len(p.pool.state) else -1, forward)
            out[number] = own.folded() if own.is_valid and slot < len(p.pool.state) else torch.nan
        return
    for pool in EagerBatch.each(p, alone=True):
        if pool.live.item():
            if (own := kind(p, pool.numbers.start, int(pool.first), forward)).is_valid:
                own.advance(pool, out[pool.tokens(0, pool.length)])
                for slots in pool.bad_snapshots:
                    own.arrays["counts"][slots[slots >= 0]] = 0
            else:
                pool.live, pool.refused = ~pool.live, pool.live
        pool.finish(out)


class _Slot:
    """What one sequence reads: the state and the waiting rows of the slot `first`, or nothing if that is below 0."""

    def __init__(self, p: Step, number: int, first: int, forward: Forward) -> None:
        assert p.deferral.pending is not None
        self.p, self.first, self.forward, self.layout = p, first, forward, p.pending_layout
        self.arrays = self.layout.views(p.deferral.pending)
        counts, accepted = Counts(), 1
        self.state = p.v.new_zeros(p.state_shape[1:], dtype=wide(p.v))
        if first >= 0:
            counts = Counts.unpacked(int(self.arrays["counts"][first, 0, 0, 0]))
            accepted = 1 if p.pool.accepted is None else int(p.pool.accepted[number])
            self.state.copy_(p.pool.state[first])
        kept = counts.kept(self.layout, accepted)
        self.is_valid, self.start, self.count = kept is not None, counts.start, kept or 0

    def _rows(self, first: int, count: int) -> Tensor:
        return torch.arange(first, first + count, device=self.state.device) % self.layout.rows

    def _read(self, name: str) -> Tensor:
        return self.arrays[name][max(self.first, 0), self._rows(self.start, self.count)]

    def _tokens(self, pool: EagerBatch) -> dict[str, Tensor]:
        return {name: x[pool.tokens(0, pool.length)] for name, x in self.p.tokens.items()}

    def _run(self, tokens: dict[str, Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        out, final = self.forward(fields.replace(self.p, **tokens, state=state[None], cu_seqlens=None).as_problem())
        return out, final[0]

    def _store(self, slot: int, state: Tensor | None, counts: Counts) -> None:
        if state is not None:
            self.p.pool.state[slot] = state
        self.arrays["counts"][slot] = counts.packed()

    def _counts(self, before: int, length: int, start: int) -> Counts:
        drafts = 0 if self.p.pool.accepted is None else length - 1
        return Counts(before + length - drafts, drafts, start)


class _Ring(_Slot):
    def folded(self) -> Tensor:
        if self.count == 0:
            return self.state
        running, weights, v, k = (self._read(name).to(self.state.dtype) for name in ("log_decay", "beta", "v", "k"))
        k = k.repeat_interleave(v.shape[1] // k.shape[1], 1) * (running[-1] - running).exp2()
        return self.state * running[-1].exp2()[..., None] + torch.einsum("thk,thv->hkv", k, v * weights)

    def advance(self, pool: EagerBatch, out: Tensor) -> None:
        p, own, state, layout = self.p, int(pool.own), self.folded(), self.layout
        if pool.length > layout.drafted or p.pool.snapshot_slots is not None:
            return self._prefill(pool, out, state)
        count, start = self.count, self.start
        running = self._read("log_decay")[-1] if count else 0
        folds = self.first != own or count + pool.length > layout.rows - layout.drafted
        if folds:
            count, start, running = 0, (start + count) % layout.rows if self.first == own else 0, 0
        self._store(own, state if folds else None, self._counts(count, pool.length, start))
        x = Inputs(p, pool.tokens(0, pool.length), 1)
        values, mixed = x.read(p.v), []
        for token, row in enumerate(self._rows(start + count, pool.length)):
            q, k, v, beta = (y[token, 0] for y in (x.q, x.k, values, x.beta))
            g = torch.zeros_like(beta) if x.g is None else (x.g[token, 0] / math.log(2)).clamp(min=_FLOOR)
            state, running = state * g.exp2().mT, running + g[:, 0]
            v = v - k @ state if p.rule.is_delta else v
            state = state + k.mT * (beta * v)
            mixed.append(q @ state)
            norm = 1 if x.k_norm is None else x.k_norm[token, 0].repeat_interleave(x.group, 0)
            kept = {"log_decay": running, "beta": (beta * norm)[:, 0], "v": v[:, 0]}
            for name, y in (kept | {"k": p.k[pool.tokens(token, token + 1)][0, 0]}).items():
                self.arrays[name][own, row] = y
        out.copy_(torch.cat(mixed, 1).transpose(0, 1) + (0 if p.rule.D is None else _skipped(p, pool)))

    def _prefill(self, pool: EagerBatch, out: Tensor, state: Tensor) -> None:
        tokens, done = self._tokens(pool), 0
        for count, slots in pool.stores:
            out[:, done:count], state = self._run({name: x[:, done:count] for name, x in tokens.items()}, state)
            if (slot := int(slots)) >= 0:
                self._store(slot, state, Counts())
            done = count


def _skipped(p: Step, pool: EagerBatch) -> Tensor:
    assert p.rule.D is not None
    return p.rule.D.to(wide(p.v)).reshape(p.v.shape[2], -1) * p.v[pool.tokens(0, pool.length)]


class _OpenChunk(_Slot):
    """Runs the training forward again from the edge of the chunk."""

    def _joined(self, tokens: dict[str, Tensor]) -> dict[str, Tensor]:
        """The waiting rows, and then the tokens."""
        found = {}
        for name, x in tokens.items():
            shape, dtype = (1, self.count, *x.shape[2:]), x.dtype if name in "qkv" else wide(self.p.v)
            old = x.new_zeros(shape) if name == "q" else self._read(array_of(name)).view(shape)
            found[name] = torch.cat([old.to(dtype), x.to(dtype)], 1)
        return found

    def folded(self) -> Tensor:
        none = EagerBatch(self.p, slice(0, 1), slice(0, 1), 0, 0, [False])
        return self._run(self._joined(self._tokens(none)), self.state)[1]

    def advance(self, pool: EagerBatch, out: Tensor) -> None:
        joined, state, done = self._joined(self._tokens(pool)), self.state, 0
        outputs: list[Tensor] = []
        for count, slots in pool.stores:
            counts = self._counts(self.count, count, 0)
            edge, end = counts.sure // CHUNK * CHUNK, self.count + count
            part, state = self._run({name: x[:, done:edge] for name, x in joined.items()}, state)
            outputs, done = [*outputs, part], edge
            if (slot := int(slots)) >= 0:
                self._store(slot, state, counts._replace(sure=counts.sure - edge))
                for name in joined.keys() - {"q"}:
                    rows = self.arrays[array_of(name)][slot, : end - edge]
                    rows.copy_(joined[name][0, edge:end].view(rows.shape))
        outputs.append(self._run({name: x[:, done:] for name, x in joined.items()}, state)[0])
        out.copy_(torch.cat(outputs, 1)[:, self.count :])
