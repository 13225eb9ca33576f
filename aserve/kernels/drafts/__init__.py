"""Speculative decoding on the device: accepting draft tokens, and proposing them by n-gram."""
