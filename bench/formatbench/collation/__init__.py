"""Conversion between the Python values of single samples and the columns of a batch."""
