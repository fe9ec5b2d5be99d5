"""Ops and hardware in, specialised source out."""
