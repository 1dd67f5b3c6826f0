"""Linear attention: Mamba-2, lightning attention and GLA."""
