"""Measure a user's own loader, and gate it against a base."""
