"""Importers for layouts of image files with annotation files. Each returns a `Listing`."""
