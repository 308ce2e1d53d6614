"""The figures. catalogue.py has each by its name."""
