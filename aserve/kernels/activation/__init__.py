"""The activations of feed-forward blocks, and output gates."""
