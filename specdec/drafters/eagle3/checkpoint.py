"""EAGLE-3 on disk. We save the flat layout, which vLLM and SGLang load as it is, and read that of `speculators` too."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from specdec.drafters.checkpoint import drafter_folder, read_weights
from specdec.drafters.eagle3.config import Eagle3Config, usual_layers
from specdec.drafters.eagle3.drafter import Eagle3Drafter
from specdec.drafters.eagle3.layouts import (
    LAYER_IDS,
    from_json,
    is_deepspec,
    is_eagle3,
    to_flat_json,
    to_speculators_json,
)
from specdec.drafters.eagle3.model import Eagle3
from specdec.drafters.exportable import Export, Exportable
from specdec.drafters.settings import DrafterSettings
from specdec.drafters.speculators import is_speculators, take_copies, take_vocabulary, vocabulary_maps
from specdec.errors import require
from specdec.layers.fusion import load_weights
from specdec.ops.table import load_ops
from specdec.storage.files import read_json
from specdec.targets.config import TargetConfig
from specdec.targets.target import Target


class Eagle3Checkpoint(Exportable):
    """Its `copies` need not be the target's: most published drafters have trained their heads."""

    config: Eagle3Config

    @classmethod
    def recognises(cls, raw: Mapping[str, Any]) -> bool:
        return is_eagle3(raw)

    @classmethod
    def read(cls, name: str | Path) -> Self:
        folder = drafter_folder(name)
        config, stored = from_json(read_json(folder / "config.json"), name), read_weights(folder, name)
        tensors = {key.replace("midlayer.", "layers.0."): x for key, x in stored.items() if "verifier_" not in key}
        vocabulary = take_vocabulary(tensors, config.vocab_size, name)
        vocabulary = None if vocabulary == list(range(config.vocab_size)) else vocabulary
        copies = take_copies(tensors, vocabulary)
        require(
            config.shape.hidden == config.target_hidden_size or copies.keys() == {"embed_tokens", "lm_head"},
            f"{name} has another hidden size than its target, so it needs an embed_tokens and an lm_head: add them.",
        )
        for key, (tokens, weight) in copies.items():
            wanted = [len(tokens) if tokens else config.vocab_size, config.shape.hidden]
            require(
                list(weight.shape) == wanted,
                f"{name} has {key} of shape {list(weight.shape)}, but its config.json and d2t mean {wanted}: "
                "use the files that were saved together.",
            )
        return cls(config, tensors, vocabulary, str(name), copies)

    def adapted(self, target: TargetConfig, settings: DrafterSettings | None) -> Self:
        layers = self.config.target_layer_ids or usual_layers(target.layers)
        given = settings.block_size if settings and settings.path else None  # without a path, it may be the default
        size = self.block_size if given is None else given
        return replace(self, config=replace(self.config, target_layer_ids=layers, block_size=size))

    @property
    def has_head(self) -> bool:
        """For the tokens that it drafts from, which `with_full_head` changes."""
        return "lm_head" in self.copies and self.copies["lm_head"][0] == self.vocabulary

    def check_copies(self, target: Target) -> None:
        require(
            self.has_head or "lm_head" not in self.copies or self.is_copy("lm_head", target) is not False,
            f"{self.name} has trained a head of its own for its draft vocabulary: leave drafter.full_head false.",
        )

    def own_weights(self, target: Target) -> dict[str, Tensor]:
        """The embeddings and the head, on the target's device, unless they are known to be the target's."""
        return {
            name: weight.to(target.device, target.dtype)
            for name, (_, weight) in self.copies.items()
            if (name != "lm_head" or self.has_head) and not self.is_copy(name, target)
        }

    def fill(self, model: nn.Module) -> None:
        load_weights(model.state_dict(), self.config.shape, self.tensors, self.name)

    def own_model(self) -> Eagle3:
        return Eagle3(self.config, load_ops("reference"))

    def own_drafter(self) -> Eagle3Drafter:
        return Eagle3Drafter(self)

    def with_copies(self, target: Target, embeddings: bool = False) -> Self:
        """With the target's head, and its embeddings if asked, where it has none."""
        decoder, dtype, copies = target.decoder, self.tensors["fc.weight"].dtype, dict(self.copies)
        if not self.has_head:
            self.check_copies(target)
            copies["lm_head"] = self.vocabulary, decoder.lm_head.weight[self.vocabulary or slice(None)].to("cpu", dtype)
        if embeddings and "embed_tokens" not in copies:
            copies["embed_tokens"] = None, decoder.embed_tokens.weight.to("cpu", dtype)
        return replace(self, copies=copies)

    def in_layer_order(self) -> Self:
        """The same drafter for other engines, which join the features in the order of the target's layers."""
        layers, tensors = self.config.target_layer_ids, dict(self.tensors)
        order = [layers.index(layer) for layer in sorted(layers)]
        for name in tensors.keys() & {"fc.weight", "input_norm.weight"}:
            tensors[name] = tensors[name].unflatten(-1, (len(layers), -1))[..., order, :].flatten(-2)
        if self.config.fc_norm:
            tensors |= {f"fc_norm.{new}.weight": tensors[f"fc_norm.{old}.weight"] for new, old in enumerate(order)}
        return replace(self, config=replace(self.config, target_layer_ids=tuple(sorted(layers))), tensors=tensors)

    def stored_tensors(self) -> dict[str, Tensor]:
        copies = {f"{name}.weight": x for name, (_, x) in self.copies.items() if name != "lm_head" or self.has_head}
        if self.vocabulary is None:
            return self.tensors | copies
        return self.tensors | copies | vocabulary_maps(self.vocabulary, self.config.vocab_size)

    @property
    def draft_vocab_size(self) -> int | None:
        return len(self.copies["lm_head"][1]) if self.has_head else None

    def save(self, folder: Path) -> None:
        ordered = self if self.method else self.in_layer_order()  # a user's model may have more that goes by layer
        self.write(folder, to_flat_json(ordered.config, self.draft_vocab_size), ordered.stored_tensors())

    def export(self, layout: str, target: TargetConfig, load_target: Callable[[], Target]) -> Export:
        # speculators leaves what a file lacks uninitialised, and no engine takes a part of the target's head.
        whole, is_flat = self.in_layer_order(), layout == "flat"
        if not is_flat or (not self.has_head and (self.vocabulary or "lm_head" in self.copies)):
            whole = whole.with_copies(load_target(), embeddings=not is_flat)
        config, size = whole.config, whole.draft_vocab_size
        borrowed = [
            part for part, name in (("embeddings", "embed_tokens"), ("head", "lm_head")) if name not in whole.copies
        ]
        return Export(
            config=to_flat_json(config, size) if is_flat else to_speculators_json(config, size, target),
            tensors=whole.stored_tensors(),
            title="EAGLE-3",
            method="eagle3",
            layers=len(config.windows),
            feature_layers=config.target_layer_ids,
            borrows=" and ".join(borrowed) or "features",
            no_vllm=why_no_llama(config),
            no_sglang=why_no_llama(config) or why_no_sglang(config, layout),
            sglang_flags=["--speculative-num-steps", str(config.block_size - 1), "--speculative-eagle-topk", "1"],
        )

    def faults(self, folder: Path, target: TargetConfig) -> Iterator[str]:
        raw, layers = read_json(folder / "config.json"), self.config.target_layer_ids
        if is_speculators(raw) and "norm_before_residual" not in raw:
            yield "It has no norm_before_residual, which vLLM then turns on."
        if is_deepspec(raw) and not raw.get(LAYER_IDS):
            yield f"It has DeepSpec's target_layer_ids and no {LAYER_IDS}, which is what vLLM reads."
        if list(layers) != sorted(layers):
            yield "Its target layers are out of order, and other engines read them in order."
        if len(layers) != 3 and "num_aux_hidden_states" not in raw.get("transformer_layer_config", raw):
            yield f"It reads {len(layers)} target layers and has no num_aux_hidden_states, so vLLM may expect 3."
        nested, unusual = (raw.get("eagle_config") or {}).get(LAYER_IDS), layers != usual_layers(target.layers)
        if not raw.get(LAYER_IDS) and nested:
            yield f"It has {LAYER_IDS} only in eagle_config, so vLLM 0.26 reads other layers of the target."
        if not is_speculators(raw) and (nested != list(layers) if nested else unusual):
            yield f"Its eagle_config lacks {LAYER_IDS} {list(layers)}, so SGLang reads other layers of the target."


def why_no_llama(config: Eagle3Config) -> str | None:
    if not config.shape.qk_norm and config.shape.hidden % config.shape.heads:
        return f"transformers' Llama needs a drafter.heads that divides the hidden size {config.shape.hidden}."
    return None


def why_no_sglang(config: Eagle3Config, layout: str) -> str | None:
    obstacles = {
        "it reads only export.layout=flat.": layout != "flat",
        "it ignores norm_before_residual.": config.norm_before_residual,
        "its EAGLE-3 has no q and k norms.": config.shape.qk_norm,
    }
    return next((why for why, holds in obstacles.items() if holds), None)
