"""Tables and charts. They read saved results only, and never import torch."""
