"""Scripts that make the figures in the docs. README.md in this folder is their index."""
