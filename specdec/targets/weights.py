"""A target's weights, with its adapter merged: as tensors under their stored names, or as transformers' model."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from specdec.errors import SpecdecError, first_line
from specdec.layers.fusion import unstack_experts
from specdec.storage.files import read_json, write_json
from specdec.storage.hub import ADAPTER_CONFIG, SMALL_FILES, TEMPLATES, find_weights, read_tensors
from specdec.targets.adapter import adapts_whole_model, merge_adapter
from specdec.targets.config import GENERATION_FILE, PROCESSOR_FILES, TargetConfig, has_mxfp4_experts


def read_weights(config: TargetConfig, dtype: torch.dtype | str = "auto") -> dict[str, Tensor]:
    """For our own decoders. An adapter is merged in `dtype`; without one, the tensors keep their stored type."""
    if config.adapter is None:
        return unstack_experts(read_tensors(find_weights(config.base)))
    config.family.prepare_transformers(torch.device("cpu"))
    family = config.image_family
    text_part = family is not None and family.loads_as_causal_lm and not adapts_whole_model(config.adapter)
    model = read_model(config, dtype, with_vision=family is not None and not text_part)
    tensors = unstack_experts(model.state_dict().items())
    if config.tied_head and model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        del tensors["lm_head.weight"]
    if text_part:
        tensors = {key.replace("model.", "model.language_model.", 1): tensor for key, tensor in tensors.items()}
        tensors |= {key: tensor for key, tensor in read_tensors(find_weights(config.base)) if "visual." in key}
    return tensors


def read_model(
    config: TargetConfig, dtype: torch.dtype | str, with_vision: bool = False, attention: str | None = "eager"
) -> Any:
    """On the CPU. An `attention` of None is transformers' choice."""
    is_causal_lm = not with_vision and type(config.source) in MODEL_FOR_CAUSAL_LM_MAPPING
    loader = AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText
    try:
        with without_adapter(find_weights(config.base)) as folder:
            source = deepcopy(config.source) if config.adapter is None else AutoConfig.from_pretrained(folder)
            if has_mxfp4_experts(source):
                source.quantization_config["dequantize"] = True
            loaded: Any = loader.from_pretrained(
                folder,
                config=source,
                dtype=dtype,
                attn_implementation=attention,
                experts_implementation="eager" if dtype == torch.float64 else None,  # grouped products have no float64
                use_safetensors=True,
                trust_remote_code=False,
                use_kernels=False,  # later releases would fetch them from the hub
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        raise SpecdecError(
            f"transformers cannot load {config.base} ({first_line(error)}): save it again, as safetensors."
        ) from error
    model, loading = loaded
    # transformers would fill these with random numbers.
    if names := {*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}:
        raise SpecdecError(
            f"{config.base} lacks tensors or has them in another shape ({len(names)}, such as {min(names)}): "
            "use the config that was saved with these weights."
        )
    model.requires_grad_(False)
    if has_mxfp4_experts(source) and isinstance(dtype, torch.dtype):
        for weight in model.parameters():  # the experts come in BF16, whatever was asked for
            weight.data = weight.data.to(dtype)
    if config.adapter is None:
        return model
    renamed = config.image_family.renamed_modules if config.image_family else {}
    return merge_adapter(model, config.adapter, config.name, renamed)


@contextmanager
def without_adapter(folder: Path) -> Iterator[Path]:
    """Links to the folder's other files. transformers would load an adapter that it finds, and leave it unmerged."""
    if not (folder / ADAPTER_CONFIG).exists():
        yield folder
        return
    with TemporaryDirectory() as links:
        for path in folder.iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path.absolute())
        yield Path(links)


def copy_small_files(config: TargetConfig, folder: Path, tied_head: bool) -> None:
    """The configs and the tokenizer, for a checkpoint in `folder` that holds what `read_weights` gave."""
    for source in filter(None, (config.folder, config.adapter)):
        # Beside the adapter's tokenizer, leftovers of the base's would overrule its special tokens and its template.
        replaced = source != config.adapter and config.tokenizer_folder not in (source, None)
        patterns = (GENERATION_FILE, *PROCESSOR_FILES) if replaced else (*SMALL_FILES, TEMPLATES)
        for path in {path for pattern in patterns for path in source.glob(pattern)}:
            if path.name != ADAPTER_CONFIG and not path.name.endswith(".index.json"):
                (copy := folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
    stored = read_json(config.folder / "config.json")
    stored.pop("transformers_weights", None)
    for section in (stored, text := stored.get("text_config", stored)):
        if config.tied_head and not tied_head:
            section["tie_word_embeddings"] = False
        if section is text or "vocab_size" in section:
            section["vocab_size"] = config.vocab_size
    write_json(folder / "config.json", stored)
