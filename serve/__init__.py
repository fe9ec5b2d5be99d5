"""The HTTP server: API dialects over one stream of events, over an engine in another process."""
