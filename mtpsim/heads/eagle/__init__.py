"""EAGLE-1, 2 and 3 as their authors published them. EAGLE-3 can also be trained here, and exported."""
