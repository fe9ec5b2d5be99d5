"""Grades the answers of any server."""
