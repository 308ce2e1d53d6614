"""Replay: record the target's answers once, then work out the rounds that any drafter would have had.

A draft is accepted only where it equals what the target goes on to say, so only the drafts that follow the
record matter, and those need no pass of the target. docs/sweep.md has the method.
"""
