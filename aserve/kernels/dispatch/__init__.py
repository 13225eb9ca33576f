"""Tokens to the ranks that hold their experts, and their sums back, over peer-mapped memory."""
