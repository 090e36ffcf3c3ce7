"""The optional PyTorch operators."""
