"""Each module defines the `FAMILY` of one type of projector, and is found by itself."""
