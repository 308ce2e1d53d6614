"""mtpsim: measure speculative decoding with a multi-token-prediction head and its baselines.

__init__.pyi lists the public API, which docs/python.md describes. Each name loads on first use, so that importing the
package does not import torch.
"""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
