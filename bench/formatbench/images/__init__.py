"""Decode, transform, encode and normalize images."""
