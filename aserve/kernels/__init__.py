"""Each operation twice: `x.py` in torch, the reference and the CPU path; `x_triton.py` for GPUs."""
