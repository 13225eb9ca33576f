"""A rank process: its entry point, its coroutines and its device thread."""
