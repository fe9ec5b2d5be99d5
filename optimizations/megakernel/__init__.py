"""A whole step as one persistent kernel."""
