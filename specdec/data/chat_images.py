"""Ties the images that a chat names to the file that the chat came from."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from specdec.data.samples import file_digest
from specdec.storage.images import locate_image


def anchor_images(prompt: list[Any], folder: Path) -> tuple[list[Any], list[Any]]:
    """The prompt with absolute image paths, and with each file's hash for its path, which survives moving it."""
    if not _image_parts(prompt):
        return prompt, prompt
    anchored, content = deepcopy(prompt), deepcopy(prompt)
    for part, hashed in zip(_image_parts(anchored), _image_parts(content)):
        if isinstance(path := locate_image(part["image"], folder), Path):
            part["image"], hashed["image"] = str(path.absolute()), file_digest(path)
    return anchored, content


def _image_parts(prompt: list[Any]) -> list[dict[str, Any]]:
    contents = [turn["content"] for turn in prompt if isinstance(turn, dict) and isinstance(turn["content"], list)]
    return [part for content in contents for part in content if part["type"] == "image"]
