"""The short depthwise causal convolution."""
