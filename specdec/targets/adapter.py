"""A LoRA adapter, or another of peft's that can be merged, folded into the weights of its base."""

import logging
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from specdec.errors import SpecdecError, first_line, require
from specdec.storage.files import read_json
from specdec.storage.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_shapes

log = logging.getLogger(__name__)

KINDS = ("LORA", "IA3", "LOHA", "LOKR", "ADALORA", "OFT", "VERA", "TRAINABLE_TOKENS")
# With these, the adapter is more than a change of the weights, or peft imports a module that the config names.
UNMERGEABLE = ("alora_invocation_tokens", "layer_replication", "arrow_config", "megatron_config")
TOKEN_TABLE = re.compile(
    r"\.(embed_tokens|wte|embed_in|word_embeddings|lm_head|embed_out)"
    r"(\.token_adapter|\.base_layer|\.modules_to_save|\.original_module)*\.weight$"
)
# peft saves resized embeddings twice, and reads only one of the two.
SECOND_COPY = re.compile(r"\.(modules_to_save|original_module|token_adapter)\.")


def check_adapter(adapter: Path, name: object) -> None:
    settings = read_json(adapter / ADAPTER_CONFIG)
    kind, fix = settings.get("peft_type"), "use a LoRA adapter, or a whole model."
    require(kind in KINDS, f"{name} holds an adapter of the type {kind}, which specdec cannot merge: {fix}")
    for key in UNMERGEABLE:
        require(not settings.get(key), f"{name} holds an adapter with {key}, which cannot be merged: {fix}")


def resized_vocabulary(adapter: Path) -> int | None:
    """The rows of the embeddings or the head, if the adapter has its own."""
    shapes = read_shapes(adapter / ADAPTER_WEIGHTS)
    return next((shape[0] for key, shape in shapes.items() if TOKEN_TABLE.search(key)), None)


def adapts_whole_model(adapter: Path) -> bool:
    """Of an image model, whether peft was given all of it and not only its language model, whose names differ."""
    keys = read_shapes(adapter / ADAPTER_WEIGHTS)
    return any(re.search(r"\.(language_model|text_model|visual|vision_model|connector)\.", key) for key in keys)


def merge_adapter(model: Any, adapter: Path, name: object, renamed: Mapping[str, str]) -> Any:
    """`model` is transformers', on the CPU. The result computes what peft's model of the two does."""
    try:
        import peft
    except ImportError:
        raise SpecdecError(f"{name} holds an adapter, which needs peft: pip install 'specdec[adapters]'.") from None

    log.info("Merging the adapter in %s into its base", name)
    resize(model, resized_vocabulary(adapter))
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.filterwarnings("ignore", message=r".*(tie_word_embeddings|adapter keys|fan_in_fan_out)")
            settings = peft.PeftConfig.from_pretrained(str(adapter))
            adapted = peft.PeftModel(model, settings)
            loading = adapted.load_adapter(
                str(adapter), adapted.active_adapter, torch_device="cpu", key_mapping=dict(renamed)
            )
            untie(model)
            model = adapted.merge_and_unload()
    except Exception as error:  # peft's checks share no base class
        raise SpecdecError(f"peft cannot merge the adapter in {name} ({first_line(error)}): check its base.") from error
    # peft only warns of these, and leaves the layers as they were.
    surplus = [key for key in loading.unexpected_keys if not SECOND_COPY.search(key)]
    for fault, keys in (("lacks", loading.missing_keys), ("has surplus", surplus)):
        require(not keys, f"The adapter in {name} {fault} tensors, such as {min(keys, default='')}: check its base.")
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    filled = not any(layer.weight[-1].isnan().any() for layer in (table, head))
    require(
        filled, f"The adapter in {name} adds tokens but lacks their weights: save it with save_embedding_layers=True."
    )
    if torch.equal(table.weight, head.weight):
        head.weight = table.weight
    return model


@torch.no_grad()
def resize(model: Any, tokens: int | None) -> None:
    """New rows are NaN, and not random, so that any that the adapter leaves unfilled will show."""
    before = len(model.get_input_embeddings().weight)
    if tokens not in (None, before):
        model.resize_token_embeddings(tokens, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[before:] = torch.nan


def untie(model: Any) -> None:
    """Merged into a weight that the head shares with the embeddings, a change to either would change both."""
    for layer in model.get_output_embeddings().modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(layer.weight.clone(), requires_grad=False)
