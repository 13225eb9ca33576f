"""All-reduce over peer-mapped GPU memory."""
