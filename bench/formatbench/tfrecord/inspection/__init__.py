"""Summarize the contents of TFRecord files, and break down their size."""
