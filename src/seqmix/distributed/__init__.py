"""Context parallelism: the operators for sequences that are split in time across the ranks of a process group.

Each rank passes its own run of tokens, rank 0 the first, and gets the output for them. Runs may differ in length, or be
empty. All ranks must make the same calls in the same order, in the backward too. Each function takes its operator's
options, and these:

    group           the process group. The default one if None.
    cu_seqlens      a packed batch's boundaries in the whole, the same on every rank.
    shard_lengths   each rank's number of tokens. If None they are exchanged, and read on the host.

Initial and final states, `seq_idx` and attention's masks are those of the whole, and the same on every rank.
"""

from seqmix.distributed.heads import attention
from seqmix.distributed.recurrences import causal_conv, delta_rule, linear_attention, scan, selective_scan

__all__ = ["attention", "causal_conv", "delta_rule", "linear_attention", "scan", "selective_scan"]
