"""The frontend's side of the ranks: launching, watching and reusing them."""
