"""The Triton kernels and device functions that the `triton` and `hopper` back ends both use."""
