"""What the delta rule and linear attention share. Each keeps a state [K, V] for each head, and state passes through time a
chunk at a time. Linear attention is the delta rule without its correction, so the two have one problem.

    problem     a checked call, and a checked step
    arguments   the checks that both make
    eager/      the back end in PyTorch
    triton/     the back end in Triton
    geometry    K, V and the chunk, and where a call's chunks lie
    tiles       products and addresses in Triton
    gates       beta and the decay on their way in, with their derivatives
    states      the states that callers give and get
    finishing   the last steps of a backward: from sums per token to the gradients of gates, q and k
    splitting   cutting time into segments, and scanning their transitions
    stepping    the recurrence a token at a time
    work        what a Hopper state pass needs prepared: its list of work, and its gates' sums
    scheduler      launching a Hopper state pass so that it fills the GPU
    include/    the CUDA headers of those state passes
"""
