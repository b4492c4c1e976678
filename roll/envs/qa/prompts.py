"""Builds a row's prompt from its question or chat messages, and its images.

A stored prompt keeps each image as a file's bytes or path. Images are decoded when a row is used.
"""

import re
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any

from roll.envs.pictures import upright
from roll.envs.qa.image_cells import IMAGE_MARK, image_bytes, image_file, open_image, source_in_part
from roll.errors import ConfigError
from roll.utils.seeds import derive_seed

Part = dict[str, Any]  # {"type": "text", "text": ...} or {"type": "image", "image": ...}
Prompt = str | list[dict[str, Any]]  # a question as text or as parts, or chat messages

_NAMES_AN_IMAGE = re.compile(r"(?i)^data:image/|^https?://|\.(png|jpe?g|gif|webp|bmp|tiff?)$")


def may_be_image(cell: Any) -> bool:
    """Returns whether the cell may hold an image, rather than text such as `python:3.11`."""
    if isinstance(cell, str):
        return bool(_NAMES_AN_IMAGE.search(cell.strip()))
    return isinstance(cell, bytes | dict)


def make_prompt(question: str | list[Any], images: list[Any], folder: Path) -> Prompt:
    """Returns the question with the images in their places, or raises ConfigError.

    An image's relative path starts from `folder`, or else from the current folder.
    """
    if not isinstance(question, str):
        return _messages(question, images, folder)
    if not images:
        return question
    # The result is not a list of messages, so that the env's template still applies.
    return _messages([{"role": "user", "content": question}], images, folder)[0]["content"]


def _messages(given: list[Any], images: list[Any], folder: Path) -> list[dict[str, Any]]:
    messages = [_message(message, has_images=bool(images)) for message in given]
    if messages[-1]["role"] not in ("user", "tool"):
        raise ConfigError(f"the prompt must end with a user message, not {messages[-1]['role']}")
    gaps = [part for part in _image_parts(messages) if part["image"] is None]
    if images and not gaps:  # TRL puts such images before the first user message's text
        gaps = [{"type": "image"} for _ in images]
        first = next((message for message in messages if message["role"] == "user"), messages[-1])
        first["content"] = gaps + first["content"]
    if len(gaps) != len(images):
        raise ConfigError(
            f"the prompt has places for {len(gaps)} images, and the row has {len(images)}"
        )
    for gap, image in zip(gaps, images, strict=True):
        gap["image"] = image
    for part in _image_parts(messages):
        part["image"] = image_file(part["image"], folder)
    return messages


def _message(given: Any, has_images: bool) -> dict[str, Any]:
    """Returns a checked copy of a message. In a row with images, its content is a list of parts."""
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise ConfigError("a prompt that is a list must hold messages, each with role and content")
    # Parquet gives each message every key that any message has, with None as the value.
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = message["role"].strip().lower()
    content = message.setdefault("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and content:
        message["content"] = [part for item in content for part in _parts(item, has_images)]
    elif not isinstance(content, str):
        raise ConfigError(f"the prompt's {message['role']} message has no text as its content")
    elif has_images:
        message["content"] = _parts(content, has_images)
    return message


def _parts(item: Any, has_images: bool) -> list[Part]:
    """Converts one item of a message's content. An image of None is a place for a row's image."""
    kind = item.get("type") if isinstance(item, dict) else None
    if kind in ("image", "image_url"):
        return [{"type": "image", "image": source_in_part(item)}]
    if not isinstance(text := item.get("text") if kind == "text" else item, str):
        raise ConfigError(f"a message may hold text and images, not {kind or type(item).__name__}")
    pieces = re.split(f"({IMAGE_MARK})", text) if has_images and text else [text]
    return [
        {"type": "image", "image": None}
        if has_images and piece == IMAGE_MARK
        else {"type": "text", "text": piece}
        for piece in pieces
        if piece or not text
    ]


def _all_parts(prompt: Prompt) -> Iterator[Part]:
    for item in [{"type": "text", "text": prompt}] if isinstance(prompt, str) else prompt:
        yield from _all_parts(item["content"]) if "role" in item else [item]


def _image_parts(prompt: Prompt) -> list[Part]:
    return [part for part in _all_parts(prompt) if part["type"] == "image"]


def decode_images(prompt: Prompt) -> None:
    """Replaces each image file in the prompt with a PIL image, in place."""
    for part in _image_parts(prompt):
        with open_image(part["image"]) as image:
            part["image"] = upright(image)


def prompt_text(prompt: Prompt) -> str:
    """Returns the prompt's texts joined by newlines, without its system message and its images."""
    if isinstance(prompt, str):
        return prompt
    parts = _all_parts([item for item in prompt if item.get("role") != "system"])
    return "\n".join(part["text"] for part in parts if part["type"] == "text")


def prompt_hash(prompt: Prompt) -> int:
    """Returns a hash of the prompt's words and images, which ignores letter case and spacing."""
    words = prompt_text(prompt).casefold().split()
    for part in [] if isinstance(prompt, str) else _image_parts(prompt):
        # Hash the image's bytes, not its path, or moving the data would change the held-out rows.
        words.append(blake2b(image_bytes(part["image"])).hexdigest())
    return derive_seed(*words)
