"""What decoding leaves behind: records, the figures computed from them, and the run folder. No torch here."""
