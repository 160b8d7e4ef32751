"""Draw charts as PNG files, with Matplotlib."""
