"""Sample sources: generators, importers and downloads."""
