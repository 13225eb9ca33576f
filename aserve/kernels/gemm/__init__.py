"""Matrix multiplication, for every weight format."""
