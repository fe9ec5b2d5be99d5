"""The search for the fastest settings, and the profiles that keep them."""
