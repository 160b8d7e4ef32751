"""Measuring processes on the hosts of a Dask cluster."""
