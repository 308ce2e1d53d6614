"""Prompt files as people have them. Bytes become rows, and rows become prompts: docs/prompts.md."""
