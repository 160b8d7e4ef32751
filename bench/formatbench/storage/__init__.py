"""Storage backends: locations, syncing and the page cache."""
