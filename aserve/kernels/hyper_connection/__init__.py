"""Hyper-connections: several residual streams, which are mixed around each block."""
