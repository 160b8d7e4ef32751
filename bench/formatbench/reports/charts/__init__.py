"""A run's charts as plain data, which the page and the PNG files can both draw."""
