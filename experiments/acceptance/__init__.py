"""Acceptance lengths of the shipped drafters on public prompt sets."""
