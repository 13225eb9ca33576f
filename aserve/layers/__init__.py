"""The modules that model families are built from, and the loading of their weights."""
