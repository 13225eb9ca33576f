"""An asyncio LLM serving runtime."""
