"""Files on this machine: ranged reads and the page cache."""
