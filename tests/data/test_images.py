import io
import struct
import warnings
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from rcmodel import InputError
from rcmodel.data import list_images, load_batches, read_image

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def save_and_read(image, path, **options):
    image.save(path, **options)
    return read_image(path).permute(1, 2, 0).numpy()


@pytest.mark.parametrize("suffix", ["png", "PNG", "bmp", "tif", "webp", "ppm"])
def test_lossless_formats_give_the_same_pixels(tmp_path, suffix):
    assert (save_and_read(Image.fromarray(RGB), tmp_path / f"é猫.{suffix}", lossless=True) == RGB).all()


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "png"), ("CMYK", "tif"), ("P", "png"), ("P", "gif")])
def test_colour_modes_give_the_same_pixels(tmp_path, mode, suffix):
    image = Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert (save_and_read(image, tmp_path / f"a.{suffix}") == RGB).all()


@pytest.mark.parametrize(
    ("values", "suffix"),
    [
        (GREY, "png"),
        (np.stack([GREY, np.full_like(GREY, 255)], -1), "png"),
        (GREY.astype(np.uint16) * 257, "png"),
        (GREY.astype(np.uint16) * 256, "tif"),
        ((GREY.astype(np.uint16) * 256).astype(">u2"), "tif"),
        (GREY.astype(np.int32) * 257, "tif"),
        (GREY.astype(np.float32) / 255, "tif"),
    ],
)
def test_grey_of_every_depth_gives_the_same_pixels(tmp_path, values, suffix):
    assert (save_and_read(Image.fromarray(values), tmp_path / f"a.{suffix}") == GREY[..., None]).all()


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, 1), (8, -1)])
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation, rotation_count):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(np.rot90(RGB, rotation_count))
    assert (save_and_read(stored, tmp_path / f"a.{suffix}", exif=exif, lossless=True) == RGB).all()


def test_transparent_pixels_are_white(tmp_path):
    transparent = np.dstack([RGB, np.zeros_like(GREY)])
    assert (save_and_read(Image.fromarray(transparent), tmp_path / "a.png") == 255).all()


def test_arrays_and_tensors_agree_with_files():
    expected = torch.from_numpy(RGB).permute(2, 0, 1)
    for image in (RGB, RGB / 255, Image.fromarray(RGB), expected, expected / 255):
        assert torch.equal(read_image(image), expected)


@pytest.mark.parametrize("image", [torch.randn(3, 4, 4), torch.rand(3, 4, 4) * 255, torch.rand(5, 4, 4), 7])
def test_invalid_tensors_are_refused(image):
    with pytest.raises(InputError):
        read_image(image)


@given(st.integers(1, 300), st.integers(1, 300))
def test_resizing_agrees_with_pillow_and_keeps_the_edges(height, width):
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, 3), dtype=np.uint8)
    expected = np.array(Image.fromarray(pixels).resize((24, 16), Image.Resampling.BILINEAR)).astype(int)
    assert np.abs(read_image(pixels, (16, 24)).permute(1, 2, 0).numpy() - expected).max() <= 2


def test_unreadable_files_are_reported_and_order_is_preserved(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "good.png")
    Image.fromarray(np.tile(RGB, (20, 20, 1))).save(tmp_path / "truncated.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "truncated.jpg").read_bytes()[:-3000])
    (tmp_path / "text.png").write_text("not a picture")
    files = [tmp_path / name for name in ("truncated.jpg", "good.png", "text.png", "missing.png")]
    (batch,) = load_batches(files, (6, 9))
    assert [error is None for error in batch.errors] == [False, True, False, False]
    assert (batch.pixels[0].permute(1, 2, 0).numpy() == RGB).all()


def test_either_channel_layout_and_bytes_give_the_same_pixels():
    expected, file = torch.from_numpy(RGB).permute(2, 0, 1), io.BytesIO()
    Image.fromarray(RGB).save(file, "png")
    dataset = TensorDataset(expected[None], torch.zeros(1))
    sources = [RGB.transpose(2, 0, 1), torch.from_numpy(RGB), file.getvalue(), io.BytesIO(file.getvalue())]
    images = list(list_images([*sources, dataset, DataLoader(dataset)]))
    assert len(images) == 6 and all(torch.equal(read_image(image), expected) for image in images)


def test_avif_is_read_within_codec_loss(tmp_path):
    smooth = Image.fromarray(RGB).resize((90, 60), Image.Resampling.BICUBIC)
    assert np.abs(save_and_read(smooth, tmp_path / "a.avif", quality=95) - np.array(smooth, int)).mean() < 3


@pytest.mark.shared
def test_heic_is_read_within_codec_loss(shared):
    pytest.importorskip("pi_heif")  # it has no encoder, so the test cannot build the file
    actual, expected = (read_image(shared.parent / "inputs" / f"colour.{suffix}").float() for suffix in ("heic", "png"))
    assert (actual - expected).abs().mean() < 3


def write_png_header(path, side):
    def create_chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = create_chunk(b"IHDR", struct.pack(">2I5B", side, side, 8, 0, 0, 0, 0))
    pixels = create_chunk(b"IDAT", zlib.compress(b""))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels + create_chunk(b"IEND", b""))
    return path


def test_200_megapixel_photograph_is_read_upright_without_warning(tmp_path):
    image, exif, pillow_limit = Image.new("L", (16320, 12240)), Image.Exif(), Image.MAX_IMAGE_PIXELS
    image.paste(255, (0, 0, 8160, 12240))
    exif[0x0112] = 6
    image.save(tmp_path / "a.jpg", exif=exif)
    with warnings.catch_warnings(action="error"):
        pixels = read_image(tmp_path / "a.jpg", (32, 32))
    assert pixels[:, :15].min() > 250 and pixels[:, 17:].max() < 5 and pillow_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_reduced_decoding_applies_orientation_once(tmp_path, monkeypatch, suffix):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = 6
    Image.fromarray(RGB).resize((360, 240), Image.Resampling.BICUBIC).save(path, exif=exif)
    expected = read_image(path, (12, 8)).int()
    monkeypatch.setattr("rcmodel.data.decoding.MIN_REDUCED_PIXEL_COUNT", 0)
    assert 0 < (read_image(path, (12, 8)) - expected).abs().max() <= 4


@pytest.mark.parametrize("side", [20_000, 100_000])
def test_image_above_pixel_limit_is_refused_from_its_header(tmp_path, side):
    with pytest.raises(InputError, match="270,000,000"):
        read_image(write_png_header(tmp_path / "a.png", side))
