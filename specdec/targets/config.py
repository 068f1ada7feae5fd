"""What we need to know of a target before its weights are read."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from specdec.errors import SpecdecError, first_line, require
from specdec.layers.rotary import Rotary
from specdec.layers.shape import LayerShape
from specdec.quant.schemes import Schemes, read_schemes
from specdec.storage.files import read_json
from specdec.storage.hub import SMALL_FILES, find_base, find_folder
from specdec.targets.adapter import check_adapter, resized_vocabulary

if TYPE_CHECKING:
    from specdec.targets.family import Family, ImageFamily

TOKENIZER_FILES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "*.model")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
GENERATION_FILE = "generation_config.json"


@dataclass(frozen=True)
class TargetConfig:
    name: str  # the hub id or folder
    folder: Path  # with config.json; under an adapter, its base's
    source: PreTrainedConfig
    family: "Family"  # of the language model
    image_family: "ImageFamily | None"
    shape: LayerShape
    windows: tuple[int | None, ...]  # per layer
    recurrent: tuple[bool, ...]  # per layer, whether Gated DeltaNet stands in for attention
    rotary: Rotary
    vocab_size: int
    max_positions: int
    tied_head: bool
    eos_token_ids: frozenset[int]
    reads_images: bool
    quantization: Schemes | None
    why_generic: str | None  # why transformers' layers run it, and not our decoder
    adapter: Path | None  # the folder of one that is merged into the weights
    generation: Mapping[str, Any]  # what transformers takes for its generation config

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
    def no_images(self) -> str:
        """The error for one that is given to a target that reads none."""
        fix = "use a vision-language target, such as target=granite-docling"
        if self.image_family is not None:
            fix = "add its processor's files"
        elif hasattr(self.source, "vision_config"):
            fix = f"of a {self.source.model_type!r} model, specdec runs only the language model; {fix}"
        return f"{self.name} reads no images: {fix}."

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def attention_layers(self) -> int:
        return self.recurrent.count(False)

    @property
    def is_hybrid(self) -> bool:
        """Whether it keeps a recurrent state beside its pages."""
        return self.shape.delta is not None


def read_target_config(name: str | Path) -> TargetConfig:
    from specdec.targets.families import families_of, why_generic  # their files import this one

    base, adapter = find_base(name)
    folder = find_folder(base, SMALL_FILES)
    raw = read_json(folder / "config.json")
    require(
        str(raw.get("model_type")) in CONFIG_MAPPING,
        f"{name} is a {raw.get('model_type')!r} model, which transformers does not know, and remote code is never "
        "run: upgrade transformers, or use another model.",
    )
    require("dflash_config" not in raw, f"{name} is a drafter: give it as drafter.path, and its model as target.path.")
    source = read_source(folder, name)
    quantization = None if has_mxfp4_experts(source) else read_schemes(folder, raw, name)
    source.name_or_path = base  # transformers repairs some tokenizers by their hub id
    text = source.get_text_config()
    require(getattr(text, "is_causal", True), f"{name} has is_causal false, so it reads ahead: use a causal model.")
    if adapter is not None:
        check_adapter(adapter, name)
        require(not quantization, f"{name} holds an adapter for a quantized model: use the original as its base.")
        text.vocab_size = resized_vocabulary(adapter) or text.vocab_size
    generation = (raw.get("text_config") or {}) | raw
    eos = [raw.get("eos_token_id"), getattr(text, "eos_token_id", None)]
    if generation_folder := first_with((adapter, folder), [GENERATION_FILE]):
        generation = read_json(generation_folder / GENERATION_FILE)
        eos = eos if generation.get("eos_token_id") is None else [generation["eos_token_id"]]
    ends = [token for ids in eos if ids is not None for token in (ids if isinstance(ids, list) else [ids])]
    require(all(type(token) is int for token in ends), f"{name} has the eos_token_id {ends}: give token ids.")
    why = why_generic(source)
    require(not (why and quantization), f"{name} is quantized, and {why}: use the original.")

    family, image_family = families_of(name, source)
    shape, kinds = family.layer_shape(text), family.layer_types(text)
    has_processor = bool(first_with((adapter, folder), PROCESSOR_FILES))
    return TargetConfig(
        name=str(name),
        folder=folder,
        source=source,
        family=family,
        image_family=image_family,
        shape=shape,
        windows=tuple(text.sliding_window if kind == "sliding_attention" else None for kind in kinds),
        recurrent=tuple(kind == "linear_attention" for kind in kinds),
        rotary=family.rotary(text, shape.head_dim),
        vocab_size=text.vocab_size,
        max_positions=family.max_positions(text),
        tied_head=any(getattr(part, "tie_word_embeddings", False) for part in (source, text)),
        eos_token_ids=frozenset(ends),
        reads_images=image_family is not None and (has_processor or not image_family.processor_is_optional),
        quantization=quantization,
        why_generic=why,
        adapter=adapter,
        generation=generation,
    )


def has_mxfp4_experts(source: PreTrainedConfig) -> bool:
    """gpt-oss is published only so. transformers expands them at loading, which rounds nothing."""
    stored = getattr(source, "quantization_config", None)
    return source.model_type == "gpt_oss" and isinstance(stored, dict) and stored.get("quant_method") == "mxfp4"


def first_with(folders: Iterable[Path | None], patterns: Sequence[str]) -> Path | None:
    return next((folder for folder in folders if folder and any(any(folder.glob(p)) for p in patterns)), None)


def read_source(folder: Path, name: str | Path) -> PreTrainedConfig:
    def matters(record: logging.LogRecord) -> bool:
        """Some published configs have a pad_token_id outside their vocabulary. We never pad, so it is no concern."""
        return "pad_token_id must be" not in record.getMessage()

    logger = logging.getLogger("transformers.configuration_utils")
    logger.addFilter(matters)
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers' validators share no base class
        raise SpecdecError(f"{name} has a config.json that transformers refuses ({first_line(error)}).") from error
    finally:
        logger.removeFilter(matters)
