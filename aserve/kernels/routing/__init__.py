"""From a router's logits to each token's experts and their weights."""
