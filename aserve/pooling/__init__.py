"""Models that embed or rerank, and their runner. They keep no cache, and run on one rank."""
