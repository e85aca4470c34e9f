"""Pillow's images as arrays. Only a caller that has one gets here."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from schwann._native import Error


def pixels(subject: str, image: Image.Image) -> NDArray[np.uint8]:
    """Upright, and with the values that the image's file would give. `subject` is what an error calls it."""
    try:
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I;16"):
            # Pillow's own conversion would clip nearly every pixel to white.
            return np.asarray(np.rint(np.asarray(upright) / 257), np.uint8)
        return np.asarray(upright.convert("RGB"))
    except (OSError, ValueError) as error:
        raise Error(f"{subject} cannot be used: {error}") from error
