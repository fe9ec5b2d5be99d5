"""One self-contained folder for each optimization. codegen/extensions.py says how one joins a build."""
