"""What we need to know of a target before its weights are read."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from specdec.errors import SpecdecError, first_line, require
from specdec.layers.rotary import ROPE_TYPES, MultimodalRotary, Rotary
from specdec.layers.shape import LayerShape
from specdec.ops.delta import DeltaShape
from specdec.quant.schemes import Schemes, read_schemes
from specdec.storage.files import read_json
from specdec.storage.hub import SMALL_FILES, find_base, find_folder
from specdec.targets.adapter import check_adapter, resized_vocabulary
from specdec.targets.generic_config import generic_fields

TEXT_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_5_text")
IMAGE_FAMILIES = ("idefics3", "smolvlm", "qwen3_5")
TOKENIZER_FILES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "*.model")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
GENERATION_FILE = "generation_config.json"


@dataclass(frozen=True)
class TargetConfig:
    name: str  # the hub id or folder
    folder: Path  # with config.json; under an adapter, its base's
    source: PreTrainedConfig
    shape: LayerShape
    windows: tuple[int | None, ...]  # per layer
    recurrent: tuple[bool, ...]  # per layer, whether Gated DeltaNet stands in for attention
    rotary: Rotary
    vocab_size: int
    max_positions: int
    tied_head: bool
    eos_token_ids: frozenset[int]
    reads_images: bool
    quantization: Schemes | None = None
    why_generic: str | None = None  # why transformers' layers run it, and not our decoder
    adapter: Path | None = None  # the folder of one that is merged into the weights
    generation: Mapping[str, Any] = field(default_factory=dict)  # what transformers takes for its generation config

    @property
    def base(self) -> str:
        """The hub id or folder that holds the weights. It is `name`, unless that is an adapter alone."""
        return str(self.source.name_or_path)

    @property
    def tokenizer_folder(self) -> Path | None:
        return first_with((self.adapter, self.folder), TOKENIZER_FILES)

    @property
    def processor_folder(self) -> Path:
        return first_with((self.adapter,), PROCESSOR_FILES) or self.folder

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def attention_layers(self) -> int:
        return self.recurrent.count(False)

    @property
    def is_hybrid(self) -> bool:
        return self.shape.delta is not None


def read_target_config(name: str | Path) -> TargetConfig:
    base, adapter = find_base(name)
    folder = find_folder(base, SMALL_FILES)
    raw = read_json(folder / "config.json")
    require(
        str(raw.get("model_type")) in CONFIG_MAPPING,
        f"{name} is a {raw.get('model_type')!r} model, which transformers does not know, and remote code is never "
        "run: upgrade transformers, or use another model.",
    )
    require("dflash_config" not in raw, f"{name} is a drafter: give it as drafter.path, and its model as target.path.")
    quantization = read_schemes(folder, raw, name)
    try:
        with no_padding_warning():
            source = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers' validators share no base class
        raise SpecdecError(f"{name} has a config.json that transformers refuses ({first_line(error)}).") from error
    source.name_or_path = base  # transformers repairs some tokenizers by their hub id
    text = source.get_text_config()
    require(getattr(text, "is_causal", True), f"{name} has is_causal false, so it reads ahead: use a causal model.")
    if adapter is not None:
        check_adapter(adapter, name)
        require(not quantization, f"{name} holds an adapter for a quantized model: use the original as its base.")
        text.vocab_size = resized_vocabulary(adapter) or text.vocab_size
    own = first_with((adapter, folder), [GENERATION_FILE])
    generation = (raw.get("text_config") or {}) | raw if own is None else read_json(own / GENERATION_FILE)
    eos = [raw.get("eos_token_id"), getattr(text, "eos_token_id", None)]
    if own is not None and generation.get("eos_token_id") is not None:
        eos = [generation["eos_token_id"]]
    ends = [token for ids in eos if ids is not None for token in (ids if isinstance(ids, list) else [ids])]
    require(all(type(token) is int for token in ends), f"{name} has the eos_token_id {ends}: give token ids.")
    shared: dict[str, Any] = {"eos_token_ids": frozenset(ends), "adapter": adapter, "generation": generation}
    if why := why_generic(source):
        require(not quantization, f"{name} is quantized, and {why}: use the original.")
        return TargetConfig(str(name), folder, source, why_generic=why, **shared | generic_fields(name, source))
    check_supported(name, text.model_type, TEXT_FAMILIES)
    require(text.hidden_act == "silu", f"{name} uses the activation {text.hidden_act!r}: only silu is supported.")

    bias, hybrid = getattr(text, "attention_bias", False), text.model_type == "qwen3_5_text"
    shape = LayerShape(
        hidden=text.hidden_size,
        intermediate=text.intermediate_size,
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        head_dim=getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads,
        eps=text.rms_norm_eps,
        qk_norm=hybrid or text.model_type == "qwen3",
        qkv_bias=bias or text.model_type == "qwen2",
        out_bias=bias,
        mlp_bias=getattr(text, "mlp_bias", False),
        gated=hybrid,
        delta=delta_shape(text) if hybrid else None,
    )
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    # Every Qwen3.5 has a vision tower. One that was saved without its processor still serves for text.
    lacks_processor = hybrid and not first_with((adapter, folder), PROCESSOR_FILES)
    return TargetConfig(
        name=str(name),
        folder=folder,
        source=source,
        shape=shape,
        windows=tuple(text.sliding_window if kind == "sliding_attention" else None for kind in kinds),
        recurrent=tuple(kind == "linear_attention" for kind in kinds),
        rotary=(MultimodalRotary if hybrid else Rotary)(text, shape.head_dim),
        vocab_size=text.vocab_size,
        max_positions=text.max_position_embeddings,
        tied_head=bool(getattr(source, "tie_word_embeddings", False) or text.tie_word_embeddings),
        reads_images=source.model_type in IMAGE_FAMILIES and not lacks_processor,
        quantization=quantization,
        **shared,
    )


def first_with(folders: Iterable[Path | None], patterns: Sequence[str]) -> Path | None:
    return next((folder for folder in folders if folder and any(any(folder.glob(p)) for p in patterns)), None)


def why_generic(source: PreTrainedConfig) -> str | None:
    """None for what our decoders serve, and for the image and hybrid families, which nothing else can serve."""
    if source.model_type not in TEXT_FAMILIES + IMAGE_FAMILIES:
        return f"specdec has no decoder of its own for {source.model_type!r}"
    if source.model_type not in ("llama", "qwen2", "qwen3"):
        return None
    if source.hidden_act != "silu":
        return f"specdec's decoder lacks the activation {source.hidden_act!r}"
    kind = source.rope_parameters.get("rope_type", "default")
    return None if kind in ROPE_TYPES else f"specdec's decoder lacks the RoPE scaling {kind!r}"


def delta_shape(text: PreTrainedConfig) -> DeltaShape:
    heads = text.linear_num_key_heads, text.linear_num_value_heads
    return DeltaShape(*heads, text.linear_key_head_dim, text.linear_value_head_dim, text.linear_conv_kernel_dim)


@contextmanager
def no_padding_warning() -> Iterator[None]:
    """Some published configs have a pad_token_id outside their vocabulary. We never pad, so it is of no concern."""

    def matters(record: logging.LogRecord) -> bool:
        return "pad_token_id must be" not in record.getMessage()

    logger = logging.getLogger("transformers.configuration_utils")
    logger.addFilter(matters)
    try:
        yield
    finally:
        logger.removeFilter(matters)


def check_supported(name: str | Path, family: object, supported: tuple[str, ...]) -> None:
    require(family in supported, f"{name} is a {family!r} model, which is not supported: use {', '.join(supported)}.")
