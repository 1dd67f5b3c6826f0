"""The route that goes by block of keys, and gathers the queries that picked it.

With few heads for each key head, gathering a query's keys leaves most rows of a GEMM empty, and is bound by the L2
cache. Here the rows are the heads of many queries. A chunk of the queries runs at a time, which bounds the scratch.
"""

from seqmix.ops.sparse.triton.by_block.backward import backward as backward
from seqmix.ops.sparse.triton.by_block.forward import forward as forward
