"""The model being accelerated: its files, its tokenizer, and the two runners that can compute it."""
