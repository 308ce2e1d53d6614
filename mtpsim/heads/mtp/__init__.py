"""`mtp` and `eagle`: a transformer block that takes a state and a token, and is reused at every draft step."""
