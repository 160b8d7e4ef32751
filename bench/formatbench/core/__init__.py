"""Samples in memory: columns, batches, schemas and forms."""
