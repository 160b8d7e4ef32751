"""Explain the size of a store or of TFRecord files, and what would make them smaller."""
