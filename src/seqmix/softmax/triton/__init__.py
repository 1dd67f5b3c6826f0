"""The Triton code that the softmax operators share, on both GPU back ends."""
