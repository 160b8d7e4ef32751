"""Write tables for the terminal, as Markdown and as CSV."""
