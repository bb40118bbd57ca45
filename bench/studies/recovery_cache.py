"""A disk cache of the frozen transformer's tokens, so that the many models of one study encode each image once."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

from rcmodel.io.files import atomic_path
from rcmodel.model.patch_encoder import PatchEncoder
from rcmodel.runtime.samples import compute_digest

descriptors = {}  # by patch bank and image


def use_sizes(config):
    """Make `train` choose the image sizes of `config`, so that its model shares the cached tokens."""
    sizes = config.source_size, config.input_size
    return mock.patch("rcmodel.training.recipe_selection.choose_frozen_sizes", return_value=sizes)


def compute_keys(images):
    return [compute_digest(image) for image in (255 * images.float()).round().byte().cpu()]


@contextmanager
def cache_tokens(directory):
    """The keys are the pixels alone, so no code inside this context may change or differentiate the backbone."""
    extract_tokens, compute_descriptors = PatchEncoder.extract_tokens, PatchEncoder.compute_descriptors

    def load_tokens(encoder, images):
        paths = [directory / f"{key}.npy" for key in compute_keys(images)]
        if missing := [row for row, path in enumerate(paths) if not path.exists()]:
            for row, tokens in zip(missing, extract_tokens(encoder, images[missing]), strict=True):
                with atomic_path(paths[row]) as partial_path, partial_path.open("wb") as file:
                    np.save(file, tokens.half().cpu().numpy())
        return torch.stack([torch.from_numpy(np.load(path)) for path in paths]).to(images.device).float()

    def load_descriptors(encoder, images):
        bank = type(encoder), *encoder.pooling.block_weights.tolist()
        keys = [(bank, key) for key in compute_keys(images)]
        if missing := [row for row, key in enumerate(keys) if key not in descriptors]:
            descriptors.update(
                zip([keys[row] for row in missing], compute_descriptors(encoder, images[missing]), strict=True)
            )
        return torch.stack([descriptors[key] for key in keys])

    with mock.patch.multiple(PatchEncoder, extract_tokens=load_tokens, compute_descriptors=load_descriptors):
        yield
