"""Finding and reading a model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specdec.errors import SpecdecError, first_line, require
from specdec.storage.files import read_json

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
WEIGHTS = ["model*.safetensors"]
TEMPLATES = "additional_chat_templates/*.jinja"  # the named ones, such as tool_use
IN_SUBFOLDERS = ["*/*.json", "*/*.txt", "*/*.model", "*/*.safetensors"]
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class DownloadBar(tqdm):
    """Shows only once a second has passed, so that files already in the cache print nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1})

    def refresh(self, *args: Any, **kwargs: Any) -> None:
        if not self.disable and self.format_dict["elapsed"] >= self.delay:  # tqdm's own ignores the delay
            super().refresh(*args, **kwargs)


def find_folder(name: str | Path, patterns: list[str]) -> Path:
    """The folder `name`, or the hub repository `name` with the files that match `patterns` fetched."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise SpecdecError(f"{name} is a file: give the folder that holds config.json.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(name)) or ("/" in str(name) and path.parent.is_dir()):
        raise SpecdecError(f"There is no folder {name}: give a model's folder or its hub id.")
    try:
        return Path(
            snapshot_download(str(name), allow_patterns=patterns, ignore_patterns=IN_SUBFOLDERS, tqdm_class=DownloadBar)
        )
    except (OSError, HFValidationError) as error:
        raise SpecdecError(
            f"{name} is no folder, and the hub did not give it ({first_line(error)}): check the name and your login."
        ) from error


def find_base(name: str | Path) -> tuple[str, Path | None]:
    """The folder or hub id that holds the weights of the target `name`, and the folder of its adapter if it has one."""
    if not (find_folder(name, SMALL_FILES) / ADAPTER_CONFIG).exists():
        return str(name), None
    adapter = find_folder(name, [*SMALL_FILES, *WEIGHTS, ADAPTER_WEIGHTS])
    require_safetensors(adapter / ADAPTER_WEIGHTS)
    if any(path.exists() for path in weight_files(adapter)) or any(adapter.glob("pytorch_model*.bin")):
        return str(name), adapter
    base = read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")
    fix = f"correct base_model_name_or_path in its {ADAPTER_CONFIG}."
    if not base or not isinstance(base, str):
        raise SpecdecError(f"{name} is an adapter that names no base: {fix}")
    try:
        nested = (find_folder(base, SMALL_FILES) / ADAPTER_CONFIG).exists()
    except SpecdecError as error:
        raise SpecdecError(
            f"{name} is an adapter of {base}, which is neither a folder nor on the hub: {fix}"
        ) from error
    require(not nested, f"{name} is an adapter of {base}, which holds an adapter too: merge that first, or {fix}")
    return base, adapter


def find_weights(name: str | Path) -> Path:
    """The folder `name`, with its weights fetched, whatever their files are called."""
    folder = find_folder(name, SMALL_FILES + WEIGHTS)
    missing = [path.name for path in weight_files(folder) if not path.exists()]
    return find_folder(name, missing) if missing else folder


def weight_files(folder: Path) -> list[Path]:
    """In transformers' order of choice. A model saved whole over a sharded one can leave the old index behind."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    chosen, config = index if index.exists() and not whole.exists() else whole, folder / "config.json"
    if config.exists() and (named := read_json(config).get("transformers_weights")):
        chosen = folder / Path(str(named)).name
    if chosen.suffix != ".json":
        return [chosen]
    shards = read_json(chosen).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise SpecdecError(f"{chosen} has no usable weight_map: download or save it again.")
    return [folder / shard for shard in sorted(set(shards.values()))]


def read_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of a safetensors checkpoint, sharded or not."""
    for path in weight_files(folder):
        with opened(path) as file:
            for key in file.keys():  # noqa: SIM118 - the file is no mapping
                yield key, file.get_tensor(key)


def read_headers(path: Path) -> dict[str, tuple[list[int], str]]:
    """Each tensor's shape and type. Opened for PyTorch, a file that is larger than the host's memory would not map."""
    with opened(path, "numpy") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return {key: (part.get_shape(), part.get_dtype()) for key, part in slices.items()}


def read_shapes(path: Path) -> dict[str, list[int]]:
    return {key: shape for key, (shape, _) in read_headers(path).items()}


@contextmanager
def opened(path: Path, framework: str = "pt") -> Iterator[Any]:
    require_safetensors(path)
    try:
        with safe_open(path, framework) as file:
            yield file
    except SafetensorError as error:
        raise SpecdecError(f"{path} is damaged ({error}): download or save it again.") from error


def require_safetensors(path: Path) -> None:
    require(path.exists(), f"{path} is missing: save the model as safetensors, since pickles are never loaded.")


def fingerprint(name: str | Path) -> str:
    """Tells models apart by pieces from all over their weights, so that a moved model is still the same one."""
    digest, (base, adapter) = hashlib.sha256(), find_base(name)
    folder = find_weights(base)
    # Stored fingerprints cover every model*.safetensors, whether it is read or not.
    for path in sorted({*folder.glob("model*.safetensors"), *filter(Path.exists, weight_files(folder))}):
        with path.open("rb") as file:
            for offset in range(0, path.stat().st_size, max(4096, path.stat().st_size // 256)):
                file.seek(offset)
                digest.update(file.read(4096))
    if adapter is not None:
        settings = read_json(adapter / ADAPTER_CONFIG) | {"base_model_name_or_path": None}
        with (adapter / ADAPTER_WEIGHTS).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest() + json.dumps(settings, sort_keys=True).encode())
    return digest.hexdigest()[:16]
