"""The low-rank terms of LoRA adapters, for a batch that mixes several."""
