"""Paged caches of one vector a slot, and the norm and rotation on the way into them."""
