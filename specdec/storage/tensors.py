import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from specdec.storage.files import replacing_file


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any] | None = None) -> None:
    """A safetensors file that appears whole or not at all. Each metadata value is JSON; a model's weights have none."""
    header = {"format": "pt"} if metadata is None else {key: json.dumps(value) for key, value in metadata.items()}
    with replacing_file(path) as partial:
        mode = partial.stat().st_mode
        save_file(dict(tensors), partial, header)
        partial.chmod(mode)  # safetensors lets only its owner read
