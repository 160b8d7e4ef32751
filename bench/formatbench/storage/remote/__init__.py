"""Object storage and web servers: clients, retries, downloads and request counters."""
