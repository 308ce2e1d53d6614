"""A model larger than memory, which takes known texts a layer at a time and cannot decode."""
