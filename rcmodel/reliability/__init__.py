"""Reliability growth models and resilience regression: fit, rank, forecast and plot."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
