"""Attention to the keys that each query has picked."""
