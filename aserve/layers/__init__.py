"""The blocks that model families share. Each loads its own weights."""
