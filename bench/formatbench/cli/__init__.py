"""The command line: one module for each command. Only this package writes to stdout or exits."""
