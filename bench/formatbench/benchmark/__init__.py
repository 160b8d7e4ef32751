"""Planning a run and timing it in measuring processes."""
