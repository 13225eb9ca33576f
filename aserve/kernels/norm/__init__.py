"""RMSNorm, fused with the residual add and FP8 quantization."""
