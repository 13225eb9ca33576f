"""Multi-query attention to a window and to chosen cache entries."""
