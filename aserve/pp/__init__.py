"""The pipeline: stages, the relay between them, and their activations."""
