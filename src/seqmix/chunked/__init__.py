"""What chunked recurrences share. Each keeps a state [K, V] for each head, and walks through time a chunk at a time.

    geometry    K, V and the chunk, and where a call's chunks lie
    tiles       products and addresses in Triton
    gates       beta and the decay on their way in, with their derivatives
    finishing   the last steps of a backward: from sums per token to the gradients of gates, q and k
    splitting   cutting time into segments, and stitching their maps
    work        what a Hopper kernel needs prepared: its list of work, and its gates' sums
    include/    the CUDA headers of those kernels

Only `geometry` can be imported without Triton.
"""
