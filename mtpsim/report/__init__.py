"""Sentences, tables, figures and the HTML page. They read saved runs only, and never import torch."""
