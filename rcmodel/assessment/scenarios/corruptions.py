"""Image corruptions at five severities. Lengths are fractions of the image's shorter side."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from rcmodel.errors import InputError

# From float images [B, 3, H, W] in [0, 1] and a severity, to images of the same shape. It may use torch's global
# random generator, which the caller seeds.
Corruption = Callable[[Tensor, int], Tensor]
SEVERITIES = 1, 2, 3, 4, 5

EXPOSURE_STOPS = 0.25, 0.5, 1, 1.5, 2
CONTRAST_FACTORS = 0.75, 0.5, 0.35, 0.2, 0.1
DEFOCUS_SIGMAS = 0.004, 0.008, 0.014, 0.022, 0.035
MOTION_LENGTHS = 0.02, 0.04, 0.07, 0.11, 0.16
NOISE_SIGMAS = 0.01, 0.02, 0.04, 0.08, 0.16
JPEG_QUALITIES = 60, 40, 25, 15, 7
ROTATION_DEGREES = 3, 7, 15, 30, 45
OCCLUDED_FRACTIONS = 0.02, 0.05, 0.1, 0.2, 0.35
COLOUR_GAINS = 1.05, 1.1, 1.2, 1.35, 1.5


def change_exposure(images: Tensor, severity: int) -> Tensor:
    """Overexpose half of the images and underexpose the others, by 0.25 to 2 stops of pixel value."""
    stops = EXPOSURE_STOPS[severity - 1]
    return _apply_with_random_sign(images, lambda part, sign: functional.adjust_brightness(part, 2 ** (sign * stops)))


def reduce_contrast(images: Tensor, severity: int) -> Tensor:
    """Keep 75% to 10% of the contrast."""
    return functional.adjust_contrast(images, CONTRAST_FACTORS[severity - 1])


def defocus_images(images: Tensor, severity: int) -> Tensor:
    """Gaussian blur with a sigma of 0.4% to 3.5% of the side, and of at least 0.4 to 0.8 pixels."""
    return blur_images(images, max(0.3 + 0.1 * severity, DEFOCUS_SIGMAS[severity - 1] * min(images.shape[2:])))


def add_motion_blur(images: Tensor, severity: int) -> Tensor:
    """Horizontal box blur over 2% to 16% of the side, and over at least 2 to 6 pixels."""
    length = max(severity + 1, round(MOTION_LENGTHS[severity - 1] * min(images.shape[2:])))
    padded = functional.pad(images, [length // 2, 0, (length - 1) // 2, 0], padding_mode="edge")
    return avg_pool2d(padded, (1, length), stride=1)


def add_sensor_noise(images: Tensor, severity: int) -> Tensor:
    """Gaussian noise with a sigma of 1% to 16% of the range."""
    return functional.gaussian_noise(images, sigma=NOISE_SIGMAS[severity - 1])


def compress_jpeg(images: Tensor, severity: int) -> Tensor:
    """JPEG at quality 60 to 7."""
    # For PIL images torchvision uses Pillow's codec; its own, for tensors, is deprecated.
    originals = map(functional.to_pil_image, quantize_images(images).cpu())
    compressed = (functional.jpeg(image, JPEG_QUALITIES[severity - 1]) for image in originals)
    return torch.stack([functional.pil_to_tensor(image) for image in compressed]).to(images) / 255


def rotate_images(images: Tensor, severity: int) -> Tensor:
    """Rotate by 3 to 45 degrees in either direction, with the corners filled from the nearest edge."""
    degrees, size = ROTATION_DEGREES[severity - 1], list(images.shape[2:])
    padded = functional.pad(images, [max(size) // 4 + 1], padding_mode="edge")

    def rotate_part(part: Tensor, sign: int) -> Tensor:
        return functional.rotate(part, sign * degrees, InterpolationMode.BILINEAR)

    return functional.center_crop(_apply_with_random_sign(padded, rotate_part), size)


def occlude_images(images: Tensor, severity: int) -> Tensor:
    """Cover 2% to 35% of the area with a grey rectangle at a random position."""
    height, width = (max(1, round(side * OCCLUDED_FRACTIONS[severity - 1] ** 0.5)) for side in images.shape[2:])
    tops = torch.randint(images.shape[2] - height + 1, [len(images)]).tolist()
    lefts = torch.randint(images.shape[3] - width + 1, [len(images)]).tolist()
    occluded, grey = images.clone(), images.new_tensor(0.5)
    for image, top, left in zip(occluded, tops, lefts, strict=True):
        functional.erase(image, top, left, height, width, grey, inplace=True)
    return occluded


def add_colour_cast(images: Tensor, severity: int) -> Tensor:
    """Multiply red and divide blue by 1.05 to 1.5, or the reverse."""
    gain = COLOUR_GAINS[severity - 1]

    def scale_channels(part: Tensor, sign: int) -> Tensor:
        return functional.normalize(part, [0.0] * 3, [gain**-sign, 1.0, gain**sign]).clamp_(0, 1)

    return _apply_with_random_sign(images, scale_channels)


CORRUPTIONS: dict[str, Corruption] = {
    "exposure": change_exposure,
    "contrast": reduce_contrast,
    "defocus-blur": defocus_images,
    "motion-blur": add_motion_blur,
    "sensor-noise": add_sensor_noise,
    "jpeg": compress_jpeg,
    "rotation": rotate_images,
    "occlusion": occlude_images,
    "colour-cast": add_colour_cast,
}


def select_corruptions(requested: Sequence[str | Corruption] | None) -> dict[str, Corruption]:
    return CORRUPTIONS.copy() if requested is None else select_by_name("corruption", requested, CORRUPTIONS)


def select_by_name[Item](kind: str, requested: Sequence[str | Item], registry: dict[str, Item]) -> dict[str, Item]:
    """Look up each string of `requested` in `registry`. Name any other item after its function or title."""
    selected: dict[str, Item] = {}
    for item in [requested] if isinstance(requested, str) else requested:
        if isinstance(item, str):
            if item not in registry:
                raise InputError(f"there is no {kind} '{item}'; choose from {', '.join(registry)}")
            selected[item] = registry[item]
            continue
        name = getattr(item, "__name__", getattr(item, "title", type(item).__name__)).strip("<>")
        selected[f"{name}-{len(selected) + 1}" if name in selected or name in registry else name] = item
    if not selected:
        raise InputError(f"no {kind} is named; choose from {', '.join(registry)}")
    return selected


def blur_images(images: Tensor, sigma: float) -> Tensor:
    """Gaussian blur of `sigma` pixels, as a horizontal and a vertical pass."""
    kernel_size = 2 * min(max(1, round(2.5 * sigma)), min(images.shape[2:]) - 1) + 1
    images = functional.gaussian_blur(images, [kernel_size, 1], [sigma, sigma])
    return functional.gaussian_blur(images, [1, kernel_size], [sigma, sigma])


def quantize_images(images: Tensor) -> Tensor:
    """Convert floats in [0, 1] to uint8."""
    return images.clamp(0, 1).mul_(255).round_().byte()


def apply_transform(transform: Callable[[Tensor], Tensor], pixels: Tensor, seed: int) -> Tensor:
    """Apply `transform`, a function of floats in [0, 1], to uint8 `pixels`, with the global generator seeded."""
    with torch.random.fork_rng([pixels.device] if pixels.is_cuda else []), torch.no_grad():
        torch.random.default_generator.manual_seed(seed)
        if pixels.is_cuda:
            torch.cuda.default_generators[pixels.device.index].manual_seed(seed)
        images = transform(pixels / 255)
    is_float = isinstance(images, Tensor) and images.is_floating_point()
    # A sum such as `images + noise` may leave [0, 1] a little, and is clamped. A mean above 2 is the 0 to 255 scale.
    if not is_float or images.shape != pixels.shape or not images.mean().abs() <= 2:
        actual = type(images).__name__
        if isinstance(images, Tensor):
            actual = f"{images.dtype} {list(images.shape)} from {images.min():.3g} to {images.max():.3g}"
        raise InputError(f"an image transform must return floats in [0, 1] of shape {list(pixels.shape)}, got {actual}")
    return quantize_images(images).to(pixels.device)


def _apply_with_random_sign(images: Tensor, transform: Callable[[Tensor, int], Tensor]) -> Tensor:
    result, is_positive = torch.empty_like(images), torch.rand(len(images)) < 0.5
    for mask, sign in ((is_positive, 1), (~is_positive, -1)):
        if mask.any():
            result[mask] = transform(images[mask], sign)
    return result
