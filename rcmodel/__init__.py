"""An image classifier that keeps working under memory faults, attacks, drift and new classes."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
