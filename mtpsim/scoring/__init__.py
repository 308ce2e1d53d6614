"""Scoring: replay along answers that people already have. One pass over each text takes the place of decoding it.

    sources, answers    rows and runs, as tokens with their settings
    passes, store       the target's states and margins along each, kept as a record
    spelling            other tokens for the same text, which the passes try
    fit, verdict        whether this model wrote the text with those settings
    served, diagnosis   for a run of `measure`: a head beside the server, and why they differ
    writing             the run folder

docs/score.md has the method.
"""
