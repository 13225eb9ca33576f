"""Grouped-query attention over the paged KV cache."""
