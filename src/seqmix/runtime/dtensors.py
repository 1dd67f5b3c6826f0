"""Calls on DTensors: each rank runs the operator on its own shards.

A problem lists its `shardings`. Each says along which axis its leaves and results are cut when the call is, say, split
by head. What a sharding does not name is replicated, and so is an axis of one element, such as a single key head. A
sharding that names no result is one for which the operator needs all shards, and so gathers them.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from seqmix.runtime.protocols import Sharding

_SEED_STEP = 0x9E3779B1


def any_in(tensors: Sequence[Tensor | None]) -> bool:
    """A program that has DTensors has imported their module, which is slow to import."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any([isinstance(x, module.DTensor) for x in tensors])  # noqa: C419


def run(
    call: Callable[[dict[str, Any]], Sequence[Tensor]], leaves: dict[str, Any], shardings: list[Sharding],
    results: Sequence[str], written: Sequence[str] = (),
) -> list[Tensor]:  # fmt: skip
    """`call` takes the leaves with local tensors. A plain tensor counts as replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    given = {name: x for name, x in leaves.items() if isinstance(x, Tensor)}
    sharded = {name: x for name, x in given.items() if isinstance(x, DTensor)}
    mesh = next(iter(sharded.values())).device_mesh
    for name, own in sharded.items():
        if own.device_mesh != mesh:
            raise ValueError(f"{name} must be on {mesh} like the other DTensors, got {own.device_mesh}")
    ways = [_sharding_on(axis, sharded, shardings) for axis in range(mesh.ndim)]
    ways = [way if results[0] in way else {} for way in ways]
    local = dict(leaves)
    for name, x in given.items():
        axes = [way.get(name) for way in ways]
        whole = sharded[name] if name in sharded else DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        axes = [
            None if a is None or (x.shape[a] == 1 and p.is_replicate()) else a for a, p in zip(axes, whole.placements)
        ]
        for axis in axes:
            ranks = math.prod([mesh.size(i) for i, other in enumerate(axes) if other == axis])
            if axis is not None and x.shape[axis] % ranks:
                raise ValueError(
                    f"{name} must divide evenly among {ranks} ranks along axis {axis}, got {list(x.shape)}"
                )
        wanted = [Replicate() if axis is None else Shard(axis) for axis in axes]
        if list(whole.placements) != wanted:
            if name in written:
                raise ValueError(f"{name} is updated in place, and must be placed as {wanted}, got {whole.placements}")
            whole = whole.redistribute(mesh, wanted)
        # Where ranks do different work with one tensor, each finds a part of its gradient.
        parts = [Partial() if way and axis is None else own for way, axis, own in zip(ways, axes, wanted)]
        local[name] = whole.to_local(grad_placements=parts)
    if local.get("seed") is not None:  # ranks with different shards must drop different weights
        shard = 0
        for i, way in enumerate(ways):
            shard = shard * mesh.size(i) + mesh.get_local_rank(i) if way else shard
        local["seed"] = local["seed"] ^ (shard * _SEED_STEP % 2**32)
    return [
        x if x is None or x.shape == (0,) else  # which was not asked for
        DTensor.from_local(x, mesh, [Shard(way[name]) if way else Replicate() for way in ways])
        for name, x in zip(results, call(local))
    ]  # fmt: skip


def _sharding_on(mesh_axis: int, sharded: dict[str, Any], shardings: list[Sharding]) -> Sharding:
    """The one that all placements along an axis of the mesh agree with. It is empty if all are replicated."""
    from torch.distributed.tensor import Shard

    cut = {name: x.placements[mesh_axis] for name, x in sharded.items() if not x.placements[mesh_axis].is_replicate()}
    for number, (name, placement) in enumerate(cut.items()):
        if not (fitting := [way for way in shardings if type(placement) is Shard and way.get(name) == placement.dim]):
            allowed = "".join(
                [f" or Shard({axis})" for axis in sorted({way[name] for way in shardings if name in way})]
            )
            beside = f", as {next(iter(cut))} is {next(iter(cut.values()))!r}" if number else ""
            raise ValueError(f"{name} must be placed as Replicate(){allowed}{beside}, got {placement!r}")
        shardings = fitting
    return shardings[0] if cut else {}
