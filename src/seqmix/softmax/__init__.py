"""What the operators with a softmax over keys share.

scores      the terms of a score: their checks, definition, derivative and CUDA fields
kv_cache    a cache of keys and values in pages, and its checks
triton/     the same two in Triton, the online softmax, and combining split keys
hopper/     the CUDA headers of the online softmax and of the page table
"""
