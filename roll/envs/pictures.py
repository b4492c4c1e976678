"""Converts the images that envs return (PIL images or arrays) to `Picture` records."""

from contextlib import suppress
from hashlib import blake2b
from io import BytesIO
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from roll.errors import ProtocolError
from roll.types import Picture

_MAX_SIDE = 4096
_TURNS_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_image(value: Any) -> bool:
    """Returns whether the value is a PIL image, or an array with at least two dimensions."""
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 1


def to_picture(value: Any) -> Picture:
    """Returns the image as an RGB PNG with a hash of its pixels, or raises ProtocolError.

    An array is [height, width] or [height, width, channels], with 1, 3 or 4 channels.
    """
    image = value if isinstance(value, Image.Image) else _from_array(np.asarray(value))
    if not 0 < min(image.size) <= max(image.size) <= _MAX_SIDE:
        raise ProtocolError(f"an image has 1 to {_MAX_SIDE} pixels a side, not {image.size}")
    image = upright(image)
    if image.has_transparency_data:  # or black strokes on a transparent image would turn all black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = image.convert("RGB").tobytes()
    file = BytesIO()
    Image.frombytes("RGB", image.size, pixels).save(file, "PNG")  # drops the source's metadata
    digest = blake2b(repr(image.size).encode() + pixels, digest_size=16).hexdigest()
    return Picture(digest, file.getvalue())


def upright(image: Image.Image) -> Image.Image:
    """Returns an image from a file as a loaded copy, turned as its EXIF orientation says.

    An image that code has made or edited has no `format`. It is returned as it is, since any
    orientation tag may be outdated.
    """
    if not image.format:
        return image
    copy = image.copy()
    # Damaged EXIF data must not spoil good pixels, as it does in Pillow's `exif_transpose`.
    with suppress(Exception):
        return copy.transpose(_TURNS_BY_ORIENTATION[image.getexif()[ExifTags.Base.Orientation]])
    return copy


def _from_array(array: np.ndarray) -> Image.Image:
    if array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise ProtocolError(
            f"an image's array is height x width, then 1, 3 or 4 channels, not {array.shape}"
        )
    if array.dtype.kind in "fb":
        array = np.round(array * 255.0)
    if not 0 <= array.min() <= array.max() <= 255:
        raise ProtocolError("an image holds integers from 0 to 255, or floats from 0 to 1")
    return Image.fromarray((array[..., 0] if array.shape[2:] == (1,) else array).astype(np.uint8))
