"""Batch sizes. Activation memory is proportional to the pixel count, so that is what they bound."""

INFERENCE_PIXEL_COUNT = 1 << 20  # the activations of a forward pass over this many pixels stay in the CPU cache
GRADIENT_PIXEL_COUNT = 1 << 21  # a backward pass retains every activation
MAX_INFERENCE_BATCH_SIZE = 256


def choose_inference_batch_size(height: int, width: int) -> int:
    """Return the batch size for a forward pass over images of `height` x `width`."""
    return max(1, min(MAX_INFERENCE_BATCH_SIZE, INFERENCE_PIXEL_COUNT // (height * width)))


def choose_gradient_batch_size(height: int, width: int, max_size: int, min_size: int = 8) -> int:
    """Return `max_size`, or less for large images. Batch norm needs the default `min_size` to train."""
    return min(max_size, max(min_size, GRADIENT_PIXEL_COUNT // (height * width)))
