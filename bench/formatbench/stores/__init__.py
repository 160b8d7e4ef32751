"""Stores: write, open and verify a dataset in one format."""
