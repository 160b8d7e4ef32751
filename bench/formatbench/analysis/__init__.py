"""Statistics and rankings: pure functions of results."""
