"""One file for each model family. It reads its own config and builds its modules."""
