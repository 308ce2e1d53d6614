"""Does a head keep up with RL? GRPO on generated tasks, with the head measured and trained beside it."""
