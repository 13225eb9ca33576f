"""DeepSeek's lightning indexer, which picks the cache entries that a token attends to."""
