"""What the delta rule and linear attention share. Each keeps a state [K, V] for each head, and carries it through time
a chunk at a time. Linear attention is the delta rule without its correction, so the two share their kernels.

    problem         what the shared back ends need of a call
    gates           beta, the decay and Mamba's dt: their checks, definitions and derivatives
    arguments       the other checks that both operators make
    geometry        K, V and the chunk, and where a call's chunks lie
    eager/          the back end in PyTorch
    triton/         the back end in Triton
    hopper/         the scheduler of both operators' Hopper kernels
    shared_triton/  the Triton code that both GPU back ends use: gates, decoding, splitting time, and a backward's end
"""
