"""From a user's request to a run folder: check everything, decode or replay, and keep the records."""
