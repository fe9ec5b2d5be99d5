"""Worker processes for untrusted work. A job can be timed out, capped in memory and killed there."""
