"""Penalties, filters and seeded sampling."""
