"""The adapter interface, the registry and one module for each format."""
