"""Replay: record the target's answers once, then work out the rounds that any drafter would have had.

A draft is accepted only where it equals what the target goes on to say, so only the drafts that follow the
record matter, and those need no pass of the target. docs/metrics.md has the method.

Above temperature 0, a recorded token x came from an accepted draft with probability min(1, q(x) / p(x)), and replay
flips that coin. A rejected draft is drawn from max(q - p, 0). Trees and `auto` also depend on drafts that leave the
record, so there the drafter is run round by round.
"""
