"""Benchmarks of speed and memory, which need an idle machine."""
