"""GEMMs and fused MoE through the optional DeepGEMM package."""
