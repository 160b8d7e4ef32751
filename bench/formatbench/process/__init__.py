"""Child processes, signal handling, resource limits and resource usage."""
