"""The report as a single self-contained HTML file."""
