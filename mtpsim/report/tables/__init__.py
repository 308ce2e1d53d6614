"""The tables, as rows of text. markup.py beside this package writes them out."""
