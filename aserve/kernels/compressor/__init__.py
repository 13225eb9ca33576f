"""DeepSeek V4's compressor, which pools several tokens into one cache entry."""
