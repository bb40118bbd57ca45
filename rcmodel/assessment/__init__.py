"""Measuring a classifier: on a test set, through disturbances, and in a report."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
