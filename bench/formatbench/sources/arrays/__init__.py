"""Layouts that keep images as the rows of arrays."""
