"""A GEMM in which each group of outputs has inputs of its own."""
