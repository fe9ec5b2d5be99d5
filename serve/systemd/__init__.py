"""Runs the server as a systemd service, for `luce service`."""
