"""Estimates, intervals and tests, on plain numbers."""
