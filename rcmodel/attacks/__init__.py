"""Adversarial attacks on any `torch.nn.Module` that maps images in [0, 1] to logits."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
