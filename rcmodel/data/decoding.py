"""Decoding of image files to upright arrays that keep the file's sample values and bands."""

import io
import os
import threading
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from rcmodel.errors import InputError
from rcmodel.io.files import PathLike

PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .tif .tiff .webp .gif .pgm .ppm .pbm .pnm .avif .heic .heif .hif".split()  # noqa: SIM905
)
MAX_PIXEL_COUNT = 270_000_000  # the largest phone sensors have 200 million
MAX_SAMPLE_COUNT = 4 * MAX_PIXEL_COUNT  # pixels times bands
MAX_BAND_COUNT = 16  # where an array's layout is unknown, a longer axis is a spatial one
MIN_REDUCED_PIXEL_COUNT = 30_000_000  # larger images are reduced before conversion, which would copy them twice
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class DecodedImage(NamedTuple):
    values: np.ndarray  # [H, W, C]
    has_alpha: bool = False  # whether the last channel is opacity


def decode_file(source: PathLike | bytes, min_side: int | None = None, all_bands: bool = False) -> DecodedImage:
    """Decode a path or a file's bytes, at a reduced resolution of at least `min_side` where that is faster.

    With `all_bands`, the pages of a single-band TIFF and the inks of a CMYK TIFF count as bands.
    """
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(os.fspath(source), "rb") as file:
            return _decode_stream(file, min_side, all_bands)
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"not an image in one of the formats {', '.join(PILLOW_FORMATS)}, HEIC") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"the image exceeds the limit of {MAX_PIXEL_COUNT:,} pixels") from error
    except Exception as error:  # each decoder raises its own exception types on a damaged file
        raise InputError(getattr(error, "strerror", None) or str(error) or type(error).__name__) from error


def decode_pil_image(image: Image.Image, all_bands: bool) -> DecodedImage:
    """Convert `image` to an array. It is rotated in place according to its EXIF orientation."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's conversion to RGB would clip these at 255
        return DecodedImage(np.array(image)[..., None])
    # Grey stays one band only for band selection, since Pillow expands it to RGB faster than NumPy does.
    mode = "RGBA" if image.has_transparency_data else "L" if all_bands and image.mode in ("1", "L") else "RGB"
    return DecodedImage(np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode))), mode == "RGBA")


def _decode_stream(file: IO[bytes], min_side: int | None, all_bands: bool) -> DecodedImage:
    header = file.read(32)
    file.seek(0)
    if header.startswith(TIFF_SIGNATURES) and (decoded := _decode_sensor_tiff(file, all_bands)):
        return decoded
    formats: tuple[str, ...] = PILLOW_FORMATS
    if header[4:8] == b"ftyp" and not header[8:12].startswith(b"avi"):
        import pi_heif

        pi_heif.register_heif_opener()
        formats = ("AVIF", "HEIF")
    with _pillow_limit, Image.open(file, formats=formats) as image:
        _check_size(image.width * image.height)
        if decoded := _decode_16_bit_colour(file, header, image):
            return decoded
        if min_side:
            image.draft(None, (min_side, min_side))
            factor = min(image.size) // min_side
            if factor > 1 and image.width * image.height > MIN_REDUCED_PIXEL_COUNT and image.mode in ("L", "RGB"):
                image.load()  # a TIFF applies and removes its orientation tag on loading
                return decode_pil_image(image.reduce(factor), all_bands)
        return decode_pil_image(image, all_bands)


def _decode_16_bit_colour(file: IO[bytes], header: bytes, image: Image.Image) -> DecodedImage | None:
    """Decode the 16-bit colour PNG and PPM files of which Pillow would keep only the high byte."""
    if image.format == "PNG" and header[24] == 16 and not image.mode.startswith("I"):
        import imagecodecs

        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        file.seek(0)
        values = imagecodecs.png_decode(file.read())
        return DecodedImage(_apply_orientation(values, orientation), values.shape[2] in (2, 4))
    if header.startswith(b"P6") and (tile := image.tile[0]).args[-1] == 65535:  # type: ignore[attr-defined]
        file.seek(tile.offset)
        values = np.frombuffer(file.read(6 * image.width * image.height), ">u2")
        return DecodedImage(values.reshape(image.height, image.width, 3))
    return None


def _decode_sensor_tiff(file: IO[bytes], all_bands: bool) -> DecodedImage | None:
    """Decode a TIFF with more than 8 bits or with extra bands. Return None for one that Pillow decodes correctly."""
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffFileError

    try:
        tiff = TiffFile(file)
    except TiffFileError:
        return None
    with tiff:
        page = tiff.pages.first
        has_alpha = page.extrasamples in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        if not (is_grey or page.photometric == PHOTOMETRIC.RGB or (all_bands and page.samplesperpixel > 3)):
            return None
        source, axes = _find_band_source(tiff, all_bands)
        has_extra_bands = source is not page or page.samplesperpixel - has_alpha != (1 if is_grey else 3)
        if page.dtype in (np.uint8, np.bool) and not has_extra_bands:
            return None
        _check_size(page.imagewidth * page.imagelength, source.size)
        values = source.asarray()[tuple(slice(None) if axis in "YXS" else 0 for axis in axes)]
        kept_axes = [axis for axis in axes if axis in "YXS"]
        values = np.atleast_3d(values.transpose([kept_axes.index(axis) for axis in "YXS" if axis in kept_axes]))
        if "GDAL_NODATA" in page.tags and values.dtype != np.uint8 and (is_missing := values == page.nodata).any():
            values[is_missing] = np.nan if values.dtype.kind == "f" else values[~is_missing].min(initial=values.max())
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            colour = values[..., : values.shape[2] - has_alpha]
            colour[:] = {"u": 2**page.bitspersample - 1, "f": 1}.get(values.dtype.kind, -1) - colour
        if not all_bands and values.shape[2] == 4 and values.dtype == np.uint8 and values[..., 3].min() == 255:
            values, has_alpha = values[..., :3], False  # RGB with a padding byte
        return DecodedImage(_apply_orientation(values, page.tags.valueof("Orientation", 1)), has_alpha)


def _find_band_source(tiff: Any, all_bands: bool) -> tuple[Any, str]:
    """Return the first page, or the series if its pages are bands, and its axes with the band axis named 'S'."""
    page, series = tiff.pages.first, tiff.series[0]
    if page.samplesperpixel > 1 or series.ndim == 2:
        return page, page.axes
    if "C" in series.axes:  # ImageJ and OME channels
        return series, series.axes.replace("C", "S")
    if series.axes == "QYX":  # a 3-D array saved by tifffile, in either layout
        return series, "YXS" if series.shape[0] > MAX_BAND_COUNT >= series.shape[2] else "SYX"
    return (series, "S" + series.axes[1:]) if all_bands else (page, page.axes)


def _apply_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and mirror [H, W, C] `values` according to an EXIF `orientation` from 1 to 8."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _check_size(pixel_count: int, sample_count: int = 0) -> None:
    if pixel_count > MAX_PIXEL_COUNT:
        raise InputError(f"the image has {pixel_count:,} pixels, and the limit is {MAX_PIXEL_COUNT:,}")
    if sample_count > MAX_SAMPLE_COUNT:
        raise InputError(f"the image's bands have {sample_count:,} values, and the limit is {MAX_SAMPLE_COUNT:,}")


class _PillowLimit:
    """Raises Pillow's process-wide pixel limit only while a thread decodes, so that `_check_size` decides."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_count = 0
        self._original_limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._active_count:
                self._original_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_SAMPLE_COUNT
            self._active_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._active_count -= 1
            if not self._active_count:
                Image.MAX_IMAGE_PIXELS = self._original_limit


_pillow_limit = _PillowLimit()
