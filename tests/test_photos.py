"""Photos as cameras and editors save them become the pixels that Pillow makes of them."""

import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from PIL import Image, ImageOps

import models
import schwann
from miniatures import PHOTOS

ORIENTATION = 0x0112
PHOTO = Image.open(PHOTOS[0])
SMOOTH = PHOTO.resize((6, 4)).resize((96, 64), Image.BICUBIC)


def viewer(**settings):
    """Gives the pixels that a model would see, as `[height, width, 3]`."""
    nodes = [helper.make_node("Transpose", ["x"], ["rows"], perm=[0, 2, 3, 1])]
    nodes.append(helper.make_node("Flatten", ["rows"], ["image_embeds"]))
    ports = [models.tensor("x", ["batch", 3, "height", "width"])], [models.tensor("image_embeds", ["batch", None])]
    plain = {"image_processor_type": "ViTImageProcessor", "size": 24, "do_rescale": False, "do_normalize": False}
    Path("preprocessor_config.json").write_text(json.dumps(plain | settings))
    model = schwann.compile(models.save("viewer.onnx", nodes, *ports))
    return lambda image: model.embed([image])[0]


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def pixels(image):
    return np.asarray(image, np.float32).ravel()


def squashed(image):
    return pixels(image.convert("RGB").resize((24, 24), Image.BILINEAR))


@pytest.mark.parametrize("filter", [Image.BILINEAR, Image.BICUBIC])
@pytest.mark.parametrize("shape", [(1, 1), (7, 300), (19, 31), (20, 31), (480, 640), (1001, 77)])
def test_resizing_gives_pillows_bytes(filter, shape):
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    view = viewer(size={"height": 19, "width": 31}, resample=int(filter))
    # Left to itself, Pillow takes the passes of a tall image in the other order, and rounds between them.
    narrowed = Image.fromarray(noise).resize((31, shape[0]), filter)
    np.testing.assert_array_equal(view(noise), pixels(narrowed.resize((31, 19), filter)))


@pytest.mark.parametrize(
    ("settings", "resized", "filter", "corner"),
    [
        ({}, (224, 224), Image.BILINEAR, (0, 0)),
        ({"image_processor_type": "ConvNextImageProcessor"}, (418, 256), Image.BICUBIC, (97, 16)),
        ({"image_processor_type": "CLIPImageProcessor", "crop_size": 224}, (366, 224), Image.BICUBIC, (71, 0)),
    ],
)
def test_a_size_means_what_the_processor_takes_it_for(settings, resized, filter, corner):
    cropped = PHOTO.resize(resized, filter).crop((*corner, corner[0] + 224, corner[1] + 224))
    np.testing.assert_array_equal(viewer(size=224, **settings)(PHOTOS[0]), pixels(cropped))


def test_a_thin_strip_is_not_resized_whole():
    view = viewer(image_processor_type="ConvNextImageProcessor", size=224)
    assert (view(np.full((1, 3_000_000), 7, np.uint8)) == 7).all()


@pytest.mark.parametrize(
    ("format", "mode", "tolerance"),
    [
        *(("PNG", mode, 0) for mode in ["RGB", "RGBA", "L", "LA", "P", "1"]),
        *(("JPEG", mode, 3) for mode in ["RGB", "L", "CMYK"]),
        ("WEBP", "RGB", 3),
        ("GIF", "P", 0),
        ("BMP", "RGB", 0),
    ],
)
def test_formats_and_modes(format, mode, tolerance):
    image = SMOOTH.convert(mode)
    if "A" in mode:
        image.putalpha(SMOOTH.convert("L"))
    file, view = saved(image, format), viewer()
    reference = squashed(Image.open(io.BytesIO(file)))
    np.testing.assert_allclose(view(file), reference, atol=tolerance)
    np.testing.assert_array_equal(view(Image.open(io.BytesIO(file))), reference)


def test_sixteen_bits_are_scaled_and_not_clipped():
    gray, view = PHOTO.convert("L"), viewer()
    deep = Image.fromarray(np.asarray(gray).astype(np.uint16) * 257)
    for image in [deep, saved(deep, "PNG")]:
        np.testing.assert_array_equal(view(image), squashed(gray))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_photo_is_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    file, view = saved(SMOOTH, format, exif=exif), viewer()
    upright = squashed(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    for image in [file, Image.open(io.BytesIO(file))]:
        np.testing.assert_allclose(view(image), upright, atol=3)


def test_paths_bytes_and_arrays_are_the_same_image():
    view, rgb = viewer(), np.asarray(PHOTO)
    forms = [PHOTOS[0], str(PHOTOS[0]), bytearray(PHOTOS[0].read_bytes()), rgb, np.asfortranarray(rgb)]
    for image in [*forms, np.asarray(PHOTO.convert("RGBA"))]:
        np.testing.assert_array_equal(view(image), squashed(PHOTO))


def claiming(width, height):
    file = bytearray(PHOTOS[0].read_bytes())
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


UNREADABLE = {
    "HEIC": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "TIFF": saved(PHOTO, "TIFF"),
    "empty": b"",
    "not an image": b"<html>",
    "damaged or cut short": PHOTOS[0].read_bytes()[:500],
    "cut short": saved(PHOTO, "JPEG")[:-600],
    "has no end": saved(PHOTO, "JPEG", comment=saved(SMOOTH, "JPEG"))[:-600],
    "60000x60000 pixels": claiming(60_000, 60_000),
}


@pytest.mark.parametrize("message", UNREADABLE)
def test_an_unreadable_file_is_named_with_its_fault(message):
    Path("photo.jpg").write_bytes(UNREADABLE[message])
    with pytest.raises(schwann.Error, match=f"`photo.jpg`.*{message}"):
        viewer()("photo.jpg")
