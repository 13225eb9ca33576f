"""The HTTP server. Each route translates to jobs for the engine, and back from their replies."""
