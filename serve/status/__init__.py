"""The status page: three static files that read /health, /props and /metrics."""
