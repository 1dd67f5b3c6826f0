"""vLLM's official wheel is built for CUDA. As a plugin, this supplies what its CPU platform would have compiled."""

import functools

import torch

import seqmix


def platform():
    return "vllm.platforms.cpu.CpuPlatform"


def write_cache(key, value, key_cache, value_cache, places, *_, **__):
    kept = (places[: len(key)] >= 0).nonzero()[:, 0]
    page, row = places[kept] // key_cache.shape[2], places[kept] % key_cache.shape[2]
    key_cache[page, :, row], value_cache[page, :, row] = key[kept], value[kept]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    caches = dict(k_cache=key_cache.transpose(1, 2), v_cache=value_cache.transpose(1, 2))
    places = dict(lengths=seq_lens, cu_seqlens=query_start_loc, pages=block_table[: len(seq_lens)])
    seqmix.attention_step(query[None], **caches, **places, scale=scale, out=output[None])


@functools.cache
def stand_in():
    library = torch.library.Library("_C", "FRAGMENT")
    for schema in (
        "init_cpu_memory_env(int[] nodes) -> ()",
        "cpu_topk_topp_exact(Tensor(a!) logits, Tensor? k, Tensor? p) -> ()",  # all sampling here is greedy
        "silu_and_mul(Tensor(a!) out, Tensor x) -> ()",  # these two are looked up, and never called
        "relu_squared(Tensor(a!) out, Tensor x) -> ()",
    ):
        library.impl(library.define(schema), lambda *_: None, "CompositeExplicitAutograd")

    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.v1.attention.backends.cpu_attn import ops

    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = write_cache, attend
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False  # so that ranks talk through gloo
    return library
