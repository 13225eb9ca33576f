"""Rotary embeddings, fused with the KV cache write."""
