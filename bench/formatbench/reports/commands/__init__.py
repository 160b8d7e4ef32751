"""The output of every command but `run` and `report`."""
