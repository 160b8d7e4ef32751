"""The side-by-side report of several runs, such as those of two machines."""
