"""`bench`: where the time goes on this machine."""
