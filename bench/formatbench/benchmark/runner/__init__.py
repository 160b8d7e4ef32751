"""The runner's side of a run: it dispatches jobs and aggregates their responses."""
