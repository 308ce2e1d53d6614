"""The accuracy, speed and memory of `mtpsim score`."""
