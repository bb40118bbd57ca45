import json

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from rcmodel import InputError
from rcmodel.data import ImageStore, PixelFormat, fit_pixel_format, open_samples, read_image, to_pixels
from rcmodel.io.json_conversion import format_json

RGB = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
RGB[:2, :2], RGB[-2:, -2:] = 0, 255
GREY = RGB[..., 0]
BANDS = np.dstack([np.full_like(RGB, 128), GREY])


def fit_images(*images, **options):
    return fit_pixel_format(open_samples((list(images), ["a"] * len(images))), **options)


def assert_reads_as(image, pixel_format, expected):
    assert (read_image(image, pixel_format=pixel_format).permute(1, 2, 0).numpy() == np.atleast_3d(expected)).all()


def scale_to_depth(pixels, bit_depth):
    return (pixels / 255 * (2**bit_depth - 1)).round().astype(np.uint16)


@pytest.fixture
def write_tiff(tmp_path):
    def write(values, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.tif"
        tifffile.imwrite(path, values, **options)
        return path

    return write


ENCODINGS = {
    "10 bits": lambda pixels: scale_to_depth(pixels, 10),
    "12 bits": lambda pixels: scale_to_depth(pixels, 12),
    "14 bits, big-endian": lambda pixels: scale_to_depth(pixels, 14).astype(">u2"),
    "16 bits": lambda pixels: scale_to_depth(pixels, 16),
    "int32": lambda pixels: pixels.astype(np.int32),
    "uint32": lambda pixels: pixels.astype(np.uint32) * 1000,
    "signed": lambda pixels: pixels.astype(np.int16) * 8 - 1024,
    "centikelvins": lambda pixels: pixels.astype(np.uint16) * 4 + 29_000,
    "kelvins": lambda pixels: (280 + pixels / 255 * 40).astype(np.float32),
    "celsius": lambda pixels: pixels / 255 * 60 - 20,
    "reflectance": lambda pixels: (pixels / 255 * 0.03).astype(np.float32),
}


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "colour"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_sensor_values_read_as_reference_and_a_dark_image_stays_dark(write_tiff, encoding, pixels):
    values, dark_values = ENCODINGS[encoding](pixels), ENCODINGS[encoding](pixels // 4)
    path, dark_path = (
        write_tiff(each, photometric="rgb" if each.ndim == 3 else None) for each in (values, dark_values)
    )
    pixel_format = PixelFormat.from_json(json.loads(format_json(fit_images(dark_path, path))))
    for image, expected in ((path, pixels), (values, pixels), (dark_path, pixels // 4), (pixels, pixels)):
        assert_reads_as(image, pixel_format, expected)
    if encoding != "16 bits":  # whose exported graph takes [0, 1]
        batch = torch.tensor(np.atleast_3d(values).astype(np.float32)).permute(2, 0, 1)[None]
        assert (pixel_format.normalize(batch)[0].permute(1, 2, 0).numpy() * 255 == np.atleast_3d(pixels)).all()


@given(st.sampled_from([10, 12, 14, 16]), st.integers(0, 99))
def test_whole_bit_depths_are_read_by_a_right_shift(bit_depth, seed):
    values = np.random.default_rng(seed).integers(2**bit_depth, size=(8, 8), dtype=np.uint16)
    assert_reads_as(values, fit_images(values), values >> (bit_depth - 8))


@pytest.mark.parametrize("container", ["png", "ppm", "lzw", "planar"])
def test_12_bit_colour_keeps_its_low_byte(tmp_path, container):
    imagecodecs = pytest.importorskip("imagecodecs")
    values, path = scale_to_depth(RGB, 12), tmp_path / "image"
    if container == "png":
        path.write_bytes(imagecodecs.png_encode(values))
    elif container == "ppm":
        path.write_bytes(b"P6 30 20 65535\n" + values.astype(">u2").tobytes())
    elif container == "lzw":
        tifffile.imwrite(path, values, compression="lzw")
    else:
        tifffile.imwrite(path, values.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    assert_reads_as(path, fit_images(path), RGB)


@pytest.mark.parametrize(
    "values", [255 - GREY, 65535 - scale_to_depth(GREY, 16), 4095 - scale_to_depth(GREY, 12), 1 - GREY / 255]
)
def test_white_is_zero_is_inverted(write_tiff, values):
    path = write_tiff(values, photometric="miniswhite")
    assert_reads_as(path, fit_images(path), GREY)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_of_sensor_tiff_matches_pillow(write_tiff, orientation):
    reference = Image.fromarray(RGB)
    reference.getexif()[0x0112] = orientation
    path = write_tiff(scale_to_depth(RGB, 16), extratags=[(0x0112, "H", 1, orientation)])
    assert_reads_as(path, PixelFormat(), np.array(ImageOps.exif_transpose(reference)))


def test_stuck_pixel_and_missing_data_do_not_widen_the_range(write_tiff):
    counts, kelvins = scale_to_depth(GREY, 12), ENCODINGS["kelvins"](GREY)
    counts[5, 5], kelvins[5:9], kelvins[10, 10] = 65535, -9999, np.nan
    assert fit_images(counts).value_range == (0, 4095)
    path = write_tiff(kelvins, extratags=[(42113, "s", 0, "-9999")])
    assert fit_images(path).value_range == (280, 320)
    assert read_image(path, pixel_format=fit_images(path))[:, 5:9].max() == 0


def test_8_bit_images_and_unit_floats_need_no_range(write_tiff):
    assert fit_images(RGB, RGB / 2550) == fit_images(write_tiff(GREY / 255)) == PixelFormat()


def test_explicit_range_overrides_and_clips():
    pixel_format = fit_images(np.full((4, 4), -5.0), value_range=(-10, 41))
    assert to_pixels(torch.tensor([-20.0, -5, 45]).view(1, 1, 1, 3), pixel_format)[0, 0].tolist() == [[0, 25, 255]]


@pytest.mark.parametrize(
    ("training_encoding", "encoding", "message"),
    [
        (None, "12 bits", "uint16 from 0 to 4095"),
        (None, "int32", "int32 from 0 to 255"),
        (None, "kelvins", "float32 from 280 to 320"),
        ("12 bits", "16 bits", "trained on values from 0 to 4095"),
        ("kelvins", "celsius", "trained on values from 280 to 320"),
    ],
)
def test_image_on_another_scale_is_refused(write_tiff, training_encoding, encoding, message):
    pixel_format = fit_images(ENCODINGS[training_encoding](GREY) if training_encoding else GREY)
    with pytest.raises(InputError, match=message):
        read_image(write_tiff(ENCODINGS[encoding](GREY)), pixel_format=pixel_format)


def test_normalised_images_are_refused_with_the_cause():
    normalised = torch.randn(3, 8, 8)
    for function in (fit_images, read_image):
        with pytest.raises(InputError, match="remove the Normalize transform"):
            function(normalised)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (BANDS, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (BANDS, {"photometric": "minisblack", "planarconfig": "contig"}),
        (scale_to_depth(BANDS, 12).transpose(2, 0, 1), {"photometric": "minisblack", "planarconfig": "separate"}),
        (BANDS, {"photometric": "minisblack", "metadata": {"axes": "QYX"}}),
        (BANDS.transpose(2, 0, 1), {"photometric": "minisblack"}),
        (BANDS.transpose(2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX"}}),
    ],
)
def test_extra_bands_must_be_chosen(write_tiff, values, options):
    path = write_tiff(values, **options)
    with pytest.raises(InputError, match=r"4 bands .* --bands 1,2,3 or --bands 4"):
        fit_images(path)
    assert_reads_as(path, fit_images(path, bands=[4]), GREY)
    assert_reads_as(path, fit_images(path, bands=[4, 1, 2]), BANDS[..., [3, 0, 1]])


def test_bands_select_from_alpha_pages_and_arrays(write_tiff):
    pages = write_tiff(BANDS.transpose(2, 0, 1), photometric="minisblack", metadata=None)
    assert_reads_as(pages, PixelFormat(), BANDS[..., 0])  # without bands, only the first frame is read
    for image in (Image.fromarray(BANDS), pages, BANDS, BANDS.transpose(2, 0, 1), Image.fromarray(GREY)):
        assert_reads_as(image, PixelFormat(bands=[4]), GREY)
    with pytest.raises(InputError, match="reads bands 4, but the image has only 3"):
        read_image(write_tiff(RGB), pixel_format=PixelFormat(bands=[4]))


def test_bands_are_selected_once_before_a_transform():
    store = ImageStore([(RGB, "a")], (10, 30), None, PixelFormat(bands=[3, 2, 1]), lambda pixels: pixels[:, :10])
    assert (store[torch.tensor([0])][0].permute(1, 2, 0).numpy() == RGB[:10, :, ::-1]).all()


@pytest.mark.parametrize("options", [{"bands": [0]}, {"bands": [1, 2]}, {"bands": "4"}, {"value_range": (3, 3)}])
def test_invalid_option_is_named(options):
    with pytest.raises(InputError, match=f"{next(iter(options))} must be"):
        fit_images(GREY, **options)
