"""Trained draft heads: their design, their files, and the two ways to run one."""
