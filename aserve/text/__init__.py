"""Text in and out: templates, tokens, stop strings, and the parts of a reply."""
