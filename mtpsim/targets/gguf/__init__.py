"""A model in one of llama.cpp's files."""
