"""Load and accuracy measurements, on a model in this process or on a server."""
