"""Comparing the operators with their float64 definitions. `seqmix check`, `seqmix bench` and the tests use it."""
