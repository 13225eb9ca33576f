"""Attention within each input of a packed batch, with no cache."""
