"""The search for the best way to store a dataset, which is `formatbench tune`."""
