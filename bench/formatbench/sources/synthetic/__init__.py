"""Datasets generated from a seed, which compress like the real datasets that they model."""
