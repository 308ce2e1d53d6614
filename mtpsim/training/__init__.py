"""Making a head: the target writes a corpus, and the head learns to predict it."""
