"""One short file for each kind of model."""
