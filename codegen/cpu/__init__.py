"""The CPU back end: threads and vector instructions."""
