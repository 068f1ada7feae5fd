"""Where a trained drafter's files are."""

from pathlib import Path

from specdec.storage.hub import SMALL_FILES, WEIGHTS, find_folder

MASK_EMBEDDING_FILE = "mask_embedding.pt"  # where vLLM and SGLang find a trained embedding of the mask token


def drafter_folder(name: str | Path) -> Path:
    """`name` is a hub id, a drafter's folder, or the folder of the run that made it."""
    folder = find_folder(name, [*SMALL_FILES, *WEIGHTS, MASK_EMBEDDING_FILE])
    return folder / "drafter" if not (folder / "config.json").exists() and (folder / "drafter").is_dir() else folder
