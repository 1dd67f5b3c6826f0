"""Seeded random inputs for each operator."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import seqmix


@dataclass(frozen=True)
class Case:
    """A call of `seqmix.<operator>`."""

    operator: str
    arguments: dict[str, Any]

    def with_(self, **changes: Any) -> "Case":
        return replace(self, arguments={**self.arguments, **changes})

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def __call__(self, **changes: Any) -> Any:
        return getattr(seqmix, self.operator)(**{**self.arguments, **changes})

    @property
    def floats(self) -> dict[str, Tensor]:
        """The arguments that have gradients. The first has the dtype of the output."""
        return {name: x for name, x in self.arguments.items() if isinstance(x, Tensor) and x.is_floating_point()}


class Maker:
    """Makes cases of one dtype on one device."""

    def __init__(self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu", seed: int = 0) -> None:
        self.dtype, self.device = dtype, torch.device(device)
        self.wide = torch.promote_types(dtype, torch.float32)
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def normal(self, *shape: int, wide: bool = False) -> Tensor:
        x = torch.randn(shape, generator=self.generator, device=self.device, dtype=self.wide)
        return x if wide else x.to(self.dtype)

    def boundaries(self, bounds: Sequence[int] | None) -> Tensor | None:
        return None if bounds is None else torch.tensor(bounds, dtype=torch.int32, device=self.device)

    def scan(
        self, shape: Sequence[int] = (2, 37, 5), *, dim: int = 1, state: bool = False,
        bounds: Sequence[int] | None = None, log_gates: bool = False, **options: Any,
    ) -> Case:  # fmt: skip
        logs = F.logsigmoid(self.normal(*shape, wide=True) + 2)
        arguments = {"inputs": self.normal(*shape), "gates": (logs if log_gates else logs.exp()).to(self.dtype)}
        if state:
            sizes = [size for i, size in enumerate(shape) if i != dim % len(shape)]
            sizes = sizes if bounds is None else [len(bounds) - 1, *sizes[1:]]
            options = {"initial_state": self.normal(*sizes, wide=True), "return_state": True, **options}
        options = {"dim": dim, "log_gates": log_gates, "cu_seqlens": self.boundaries(bounds), **options}
        return Case("scan", arguments | options)

    def beta_sigmoid(self, shape: Sequence[int] = (3, 50, 7), scale: float = 1.0) -> Case:
        return Case("beta_sigmoid", {"x": 3 * self.normal(*shape), "scale": scale})

    def causal_conv(
        self, shape: tuple[int, int, int] = (2, 37, 24), width: int = 4, *, bias: bool = True, state: bool = False,
        bounds: Sequence[int] | None = None, activation: str | None = "silu", dilation: int = 1,
    ) -> Case:  # fmt: skip
        batch, _, channels = shape
        options = {"activation": activation, "cu_seqlens": self.boundaries(bounds), "dilation": dilation}
        arguments: dict[str, Any] = {"x": self.normal(*shape), "weight": self.normal(channels, width) / 2}
        if bias:
            arguments["bias"] = self.normal(channels, wide=True)
        if state:
            count = batch if bounds is None else len(bounds) - 1
            arguments |= {"initial_state": self.normal(count, (width - 1) * dilation, channels), "return_state": True}
        return Case("causal_conv", arguments | options)

    def gated_rms_norm(self, shape: Sequence[int] = (2, 19, 3, 128), **options: Any) -> Case:
        tensors = {"x": self.normal(*shape), "gate": self.normal(*shape), "weight": self.normal(shape[-1], wide=True)}
        return Case("gated_rms_norm", tensors | options)

    def delta_rule(
        self, batch: int = 1, length: int = 70, heads: tuple[int, int] = (1, 1), sizes: tuple[int, int] = (64, 64), *,
        gate: str | None = "head", formula: str | None = None, state: bool = False,
        bounds: Sequence[int] | None = None, normalize_qk: bool = True, beta_logits: bool = False, **options: Any,
    ) -> Case:  # fmt: skip
        """`gate` is None, "head" or "channel". `formula` is None for log decays, "softplus" or "bounded"."""
        (key_heads, value_heads), (key_size, value_size) = heads, sizes
        q, k = (self.normal(batch, length, key_heads, key_size) for _ in "qk")
        if not normalize_qk:
            q, k = (F.normalize(x.to(self.wide), dim=-1).to(self.dtype) for x in (q, k))
        beta = self.normal(batch, length, value_heads)
        arguments: dict[str, Any] = {"q": q, "k": k, "v": self.normal(batch, length, value_heads, value_size)}
        arguments |= {"beta": beta if beta_logits else beta.sigmoid(), "beta_logits": beta_logits}
        if gate is not None:
            channels = (key_size,) if gate == "channel" else ()
            raw = self.normal(batch, length, value_heads, *channels, wide=True)
            # Heads range from almost no decay to a decay of about 1/2 per token.
            rate = torch.logspace(-3 if value_heads > 2 else -1, 0, value_heads, device=self.device, dtype=self.wide)
            if formula is None:
                rate[3::4] = 0
                arguments["log_decay"] = -F.softplus(raw) * (rate[:, None] if channels else rate)
            else:
                bias = self.normal(value_heads, *channels, wide=True) - (2 if formula == "bounded" else 0)
                arguments |= {"log_decay": raw.to(self.dtype), "dt_bias": bias}
                arguments |= (
                    {"A_log": rate.log() / 8, "lower_bound": -2.0} if formula == "bounded" else {"A_log": rate.log()}
                )
        if state:
            count = batch if bounds is None else len(bounds) - 1
            initial = self.normal(count, value_heads, key_size, value_size, wide=True) * key_size**-0.5
            arguments |= {"initial_state": initial, "return_state": True}
        arguments |= {"normalize_qk": normalize_qk, "cu_seqlens": self.boundaries(bounds)}
        return Case("delta_rule", arguments | options)

    def linear_attention(
        self, batch: int = 1, length: int = 70, heads: tuple[int, int] = (1, 1), sizes: tuple[int, int] = (64, 64), *,
        gate: str | None = "head", beta: bool = True, skip: str | None = None, state: bool = False,
        bounds: Sequence[int] | None = None, **options: Any,
    ) -> Case:  # fmt: skip
        """`gate` is None, "constant", "head", "channel" or Mamba's "dt". `skip` is None, "head" or "channel"."""
        kind = gate if gate in (None, "channel") else "head"
        like = self.delta_rule(batch, length, heads, sizes, gate=kind, state=state, bounds=bounds, normalize_qk=False)
        arguments = {
            name: x for name, x in like.arguments.items() if name not in ("beta_logits", "normalize_qk", "beta")
        }
        if beta or gate == "dt":
            arguments["beta"] = self.normal(*like["beta"].shape) if gate == "dt" else like["beta"] * 4
        rates = -torch.logspace(-2, -0.5, heads[1], device=self.device, dtype=self.wide)
        if gate == "constant":
            arguments["log_decay"] = rates
        if gate == "dt":
            del arguments["log_decay"]
            arguments |= {"A": rates, "dt_bias": self.normal(heads[1], wide=True) - 1, "dt_softplus": True}
        if skip is not None:
            arguments["D"] = self.normal(heads[1], *sizes[1:] * (skip == "channel"), wide=True) / 4
        return Case("linear_attention", arguments | options)

    def attention(
        self, batch: int = 1, lengths: tuple[int, int] = (70, 70), heads: tuple[int, int] = (2, 2),
        sizes: tuple[int, int] = (64, 64), *, bounds: Sequence[int] | None = None,
        bounds_k: Sequence[int] | None = None, alibi: bool = False, sinks: bool = False,
        blocks: tuple[int, int] | None = None, mask_planes: Sequence[int] = (), density: float = 0.6,
        ranges: str | None = None, holes: bool = False, **options: Any,
    ) -> Case:  # fmt: skip
        """`blocks` is the block shape of a random mask whose leading sizes are `mask_planes`. `ranges` is a kind of
        `key_ranges`, and `holes` asks for a key mask."""
        (queries, keys), (query_heads, key_heads), (key_size, value_size) = lengths, heads, sizes
        arguments: dict[str, Any] = {
            "q": self.normal(batch, queries, query_heads, key_size),
            "k": self.normal(batch, keys, key_heads, key_size),
            "v": self.normal(batch, keys, key_heads, value_size),
            "cu_seqlens": self.boundaries(bounds),
            "cu_seqlens_k": self.boundaries(bounds_k),
        }
        if alibi:
            arguments["alibi_slopes"] = self.normal(query_heads, wide=True).sigmoid() / 8
        if sinks:
            arguments["sinks"] = self.normal(query_heads, wide=True) + 2
        if blocks is not None:
            shape = (*mask_planes, -(-queries // blocks[0]), -(-keys // blocks[1]))
            chosen = torch.rand(shape, generator=self.generator, device=self.device) < density
            arguments["block_mask"] = seqmix.BlockMask(chosen, blocks)
        if ranges is not None:
            arguments["key_ranges"] = self.key_ranges(batch, queries, keys, {"rows": 1, "runs": 90}[ranges])
        if holes:  # a long run and a few single keys
            first, end = self.key_ranges(batch, 1, keys, 1).unbind(2)
            key = torch.arange(keys, device=self.device)
            arguments["key_mask"] = ((key < first) | (key >= (first + end) // 2)) & (self.normal(batch, keys) < 2.5)
        return Case("attention", arguments | options)

    def key_ranges(self, batch: int, queries: int, keys: int, run: int) -> Tensor:
        """Runs of queries share a range. Some pass the ends of the keys."""
        shape, margin = (batch, -(-queries // run), 2), keys // 8 + 1
        ranges = torch.randint(-margin, keys + margin, shape, generator=self.generator, device=self.device)
        return ranges.sort(2).values.repeat_interleave(run, 1)[:, :queries]
