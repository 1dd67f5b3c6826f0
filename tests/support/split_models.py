"""One rank of the tests of `seqmix.hf.enable(model, group=...)`. Each also runs the whole on its own."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from seqmix import hf
from tests.support.ranks import shard, summed
from tests.survey import tiny
from tests.survey.compare import differs, tokens

LENGTH = 40
SPLITS = {1: [40], 2: [23, 17], 3: [19, 1, 20]}
# Documents that cross a cut, begin at one, lie just beside one, and pass through a shard.
DOCUMENTS = [[5, 18, 1, 16], [19, 5, 16]]


def batches(device):
    ids, places = tokens(2, LENGTH).to(device), torch.arange(LENGTH, device=device).expand(2, -1)
    packed = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in DOCUMENTS]).to(device)
    real = torch.stack([places[0] >= 25, places[0] < 21]).long()
    yield dict(input_ids=ids, position_ids=packed, labels=ids.masked_fill(packed == 0, -100))
    yield dict(input_ids=ids[:1], position_ids=places[:1], labels=ids[:1])
    padded = (real.cumsum(1) - 1).clamp(min=0)
    yield dict(
        input_ids=ids, position_ids=padded, attention_mask=real, labels=ids.masked_fill(real * padded == 0, -100)
    )


def own_part(batch):
    return {name: shard(x, SPLITS[dist.get_world_size()]) for name, x in batch.items()}


def pair(model_type, device="cpu", **changes):
    whole = tiny.build(model_type, implementation=None, **changes).to(device)
    split = copy.deepcopy(whole)
    hf.enable(whole)
    hf.enable(split, group=dist.group.WORLD)
    return whole, split


def check(whole, split, batch, averaged=False):
    want, got = whole(**batch, use_cache=False), split(**own_part(batch))
    real = own_part(batch).get("attention_mask", torch.ones_like(own_part(batch)["input_ids"])).bool()
    wanted = own_part({"logits": want.logits})["logits"]
    assert not real.any() or not differs(got.logits[real], wanted[real])
    if "labels" not in batch:
        return
    assert not differs(summed(got.loss.detach()).float(), want.loss)
    (got.loss * (dist.get_world_size() if averaged else 1)).backward()
    d_want = torch.autograd.grad(want.loss, whole.parameters(), materialize_grads=True)
    found = [torch.zeros_like(x) if x.grad is None else x.grad for x in split.parameters()]
    found = [x.full_tensor() if averaged else summed(x).float() for x in found]
    assert not differs(*(torch.cat([x.flatten() for x in grads]) for grads in (found, d_want)))
    split.zero_grad()


def check_models(device, *model_types):
    for model_type in model_types:
        models = pair(model_type, device)
        for batch in batches(device):
            check(*models, batch)


def layers_of(model):
    return model.base_model.layers


def check_wrapped(device, *model_types):
    """Under FSDP2 and activation checkpointing, with each layer compiled. Then compiled whole."""
    for model_type in model_types:
        torch.compiler.reset()
        whole, split = pair(model_type, device)
        for model in (whole, split):
            model.set_experts_implementation("batched_mm")
        batch = next(batches(device))
        check(whole, torch.compile(copy.deepcopy(split), backend="aot_eager"), batch)
        split.train().gradient_checkpointing_enable()
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for layer in layers_of(split):
            layer.compile(backend="aot_eager", fullgraph=True)
        for module in (*layers_of(split), split):
            fully_shard(module, mesh=mesh)
        # transformers' hub kernels set a global in each layer, so a stock model needs this too.
        with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
            check(whole, split, batch, averaged=True)


def check_refusals(device):
    for model_type, changes, pattern in (
        ("bloom", {}, r"h.0.self_attention \(BloomAttention\) cannot be split"),
        ("recurrent_gemma", {}, "RecurrentGemmaRecurrentBlock"),
        ("deepseek_v32", {}, "DeepseekV32"),
        ("llama", dict(rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4)), "RotaryEmbedding"),
    ):
        with pytest.raises(ValueError, match=f"^group .*{pattern}"):
            pair(model_type, **changes)
    (whole, split), batch = pair("qwen3_5_text"), own_part(next(batches(device)))
    holes = own_part({"attention_mask": (torch.arange(LENGTH) != 10).expand(2, -1)})
    for name, changes in (
        ("position_ids", {"position_ids": None}),
        ("use_cache", {"use_cache": True}),
        (*holes, holes),
    ):
        with pytest.raises(ValueError, match=f"^{name} "):
            split(**batch | changes)
    with pytest.raises(RuntimeError, match="cannot be split.*passes unknown"):
        split(**batch, unknown=1)
    with pytest.raises(RuntimeError, match="cannot be split.*is not told"):
        layers_of(split)[0].linear_attn(torch.ones(1, 4, split.config.hidden_size))
    hf.enable(split)
    assert torch.equal(split(**batch).logits, whole(**batch).logits)


def survey(device):
    """Every causal model either gives one process's logits, or says that it cannot be split."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    faults, served = [], 0
    for model_type in tiny.causal_types():
        try:
            whole, split = pair(model_type)
        except ValueError as error:
            faults += [] if str(error).startswith("group must") else [(model_type, error)]
            continue
        batch = {name: x for name, x in next(batches(device)).items() if name != "labels"}
        with torch.no_grad():
            try:
                want = own_part({"logits": whole(**batch, use_cache=False).logits})["logits"]
            except Exception:  # it needs more than tokens
                continue
            try:
                is_wrong = summed(torch.tensor(float(differs(split(**own_part(batch)).logits, want))))
                faults, served = faults + [(model_type, "differs")] * bool(is_wrong), served + 1
            except Exception as error:
                faults += [] if "cannot be split" in str(error) else [(model_type, error)]
    assert not faults, faults
    assert served > 50
