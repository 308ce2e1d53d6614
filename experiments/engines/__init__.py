"""Checks of mtpsim against other engines and against the code of heads' authors."""
