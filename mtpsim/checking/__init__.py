"""`mtpsim check`: evidence that decoding is lossless for one model and its drafters. See docs/commands.md."""
