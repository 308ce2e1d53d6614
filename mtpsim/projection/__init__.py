"""What an acceptance length buys on a large model and real GPUs. No torch and no weights: docs/projection.md."""
