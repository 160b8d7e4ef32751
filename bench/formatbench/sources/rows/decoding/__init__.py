"""Decode stored values safely."""
