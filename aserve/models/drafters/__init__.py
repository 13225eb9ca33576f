"""Models that propose draft tokens: one file for each kind."""
