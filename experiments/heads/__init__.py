"""How the shipped heads and gates are made and checked."""
