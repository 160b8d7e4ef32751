"""A run's tables as plain data, which each renderer can draw."""
