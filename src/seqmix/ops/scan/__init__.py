"""The gated linear scan."""
