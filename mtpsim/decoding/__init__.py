"""The decoding loop, its sampling rules, and the interface through which it asks for drafts."""
