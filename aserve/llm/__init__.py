"""The engine, and `LLM`, which runs it for Python programs."""
