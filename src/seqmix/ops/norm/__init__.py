"""The gated RMS norm that follows a recurrent mixer."""
