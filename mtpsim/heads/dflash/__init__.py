"""DFlash, a block drafter: one pass drafts a whole block."""
