"""The Triton kernels and helpers that the operators of indexed attention share."""
