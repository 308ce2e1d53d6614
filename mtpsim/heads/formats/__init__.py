"""Heads that others trained: a loader for each published format, and an exporter for EAGLE-3."""
