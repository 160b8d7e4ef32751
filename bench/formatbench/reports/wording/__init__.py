"""Text formatting of numbers, names and findings."""
