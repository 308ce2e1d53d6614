"""Following a policy through its training, from inside transformers' Trainer. docs/rl.md describes it."""
