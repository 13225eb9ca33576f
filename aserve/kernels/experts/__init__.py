"""MoE routing and the grouped GEMMs of the experts."""
