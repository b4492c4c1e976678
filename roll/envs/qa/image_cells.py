"""Finds the image file that a dataset's cell or message part gives, for `qa` and for `roll sft`."""

import base64
import re
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image

from roll.errors import ConfigError

ImageFile = bytes | Path  # the file's contents, or its absolute path

IMAGE_MARK = "<image>"  # in verl's and ShareGPT's text, the place of the row's next image


def source_in_part(part: dict[str, Any]) -> Any:
    """Returns what a message's image part holds, or None if it only marks a place for an image."""
    return next(filter(None, map(part.get, ("image", "image_url", "url", "path"))), None)


def image_file(source: Any, folder: Path) -> ImageFile:
    """Returns the file that a path, a data URL or bytes give. Raises ConfigError if it is no image.

    A relative path starts from `folder`, or else from the current folder. Only the file's header is
    checked.
    """
    if isinstance(source, dict):  # as datasets, verl or OpenAI write an image
        is_inline = str(source.get("url")).startswith("data:")
        keys = ("bytes", "url") if is_inline else ("bytes", "path", "image", "image_url", "url")
        return image_file(next(filter(None, map(source.get, keys)), None), folder)
    if not isinstance(source, str | bytes):
        raise ConfigError("an image must be a file's path, a file's bytes or a data: URL")
    if isinstance(source, str) and re.match(r"https?://", source):
        raise ConfigError(f"download the image {source[:200]}, and give its path instead")
    file: ImageFile
    try:
        if isinstance(source, bytes):
            file = source
        elif source.startswith("data:"):
            file = base64.b64decode(source.partition(",")[2])
        else:
            path = Path(source.strip().removeprefix("file://")).expanduser()
            file = next(filter(Path.exists, (folder / path, path)), folder / path).absolute()
        open_image(file).close()
    except Exception as error:  # Pillow raises many types for a damaged or huge file
        raise ConfigError(f"an image can't be read: {error!s:.300}") from None
    return file


def open_image(file: ImageFile) -> Image.Image:
    return Image.open(BytesIO(file) if isinstance(file, bytes) else file)


def image_bytes(file: ImageFile) -> bytes:
    return file if isinstance(file, bytes) else file.read_bytes()
