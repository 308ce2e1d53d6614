"""Block drafters, of which one pass drafts a whole block: DFlash, and DFlash2, DSpark, Domino and DFlare after it."""
