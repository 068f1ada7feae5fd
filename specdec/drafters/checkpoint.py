"""A trained drafter, in memory and on disk. A method with a published layout has a subclass."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from specdec.drafters.interface import Drafter
from specdec.drafters.settings import DrafterSettings
from specdec.drafters.vocabulary import read_vocabulary, write_vocabulary
from specdec.errors import SpecdecError, require
from specdec.storage.files import check_version, read_json, write_json, writing
from specdec.storage.hub import SMALL_FILES, WEIGHTS, find_folder, read_tensors
from specdec.storage.tensors import write_tensors
from specdec.targets.config import TargetConfig
from specdec.targets.target import Target

if TYPE_CHECKING:
    from specdec.drafters.trainable import Method

METHOD_FILE = "method.json"  # in the folder of a drafter that only a user's class can decode with
FORMAT_VERSION = 1  # of that file, and of a MethodConfig
COPY_TOLERANCE = 0.01  # relative; BF16 rounds by less
MASK_EMBEDDING_FILE = "mask_embedding.pt"  # where vLLM and SGLang find a trained embedding of the mask token


@dataclass(frozen=True)
class MethodConfig:
    """What any drafter needs of its target."""

    block_size: int
    target_layer_ids: Sequence[int]
    hidden_size: int
    vocab_size: int
    num_target_layers: int | None

    @classmethod
    def of(cls, target: TargetConfig, block_size: int, layers: Sequence[int]) -> Self:
        return cls(block_size, tuple(layers), target.shape.hidden, target.vocab_size, target.layers)

    def check_fits(self, target: TargetConfig, name: object = "The drafter") -> None:
        for what, ours, theirs in (
            ("hidden size", self.hidden_size, target.shape.hidden),
            ("vocabulary", self.vocab_size, target.vocab_size),
            ("layer count", self.num_target_layers or target.layers, target.layers),
        ):
            require(
                ours == theirs,
                f"{name} is for a target with {what} {ours}, but {target.name} has {theirs}: "
                "use the target that it was trained on, or train a new drafter.",
            )
        layers = list(self.target_layer_ids)
        require(layers, f"{name} reads none of the target's layers: give it one, even if it makes no use of that.")
        require(len(set(layers)) == len(layers), f"{name} reads target layers {layers}: give distinct ones.")
        require(
            all(0 <= layer < target.layers for layer in layers),
            f"{name} reads target layers {layers}: {target.name} has 0 to {target.layers - 1}.",
        )
        require(
            self.block_size <= (most := target.family.max_window),
            f"{name} has block_size {self.block_size}, and a hybrid target verifies at most {most} tokens at "
            "once: use a smaller block size.",
        )

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


@dataclass
class Checkpoint:
    config: Any  # a MethodConfig, or one with its `block_size`, `target_layer_ids`, `check_fits` and `to_json`
    tensors: dict[str, Tensor]
    vocabulary: list[int] | None = None  # the tokens that it drafts from, if not all
    name: str = "The drafter"
    # The target's embeddings and head, where a file has them: the tokens of their rows, if not all, and the rows
    copies: dict[str, tuple[list[int] | None, Tensor]] = field(default_factory=dict)
    method: "Method | None" = None  # a user's, whose model and drafter replace those of the layout

    @classmethod
    def recognises(cls, raw: Mapping[str, Any]) -> bool:
        """Whether a config.json is in this layout."""
        return raw.keys() >= {"format_version", *(field.name for field in fields(MethodConfig))}

    @classmethod
    def read(cls, name: str | Path) -> Self:
        folder = drafter_folder(name)
        raw = read_json(folder / "config.json")
        check_version(raw, FORMAT_VERSION, folder / "config.json")
        config = MethodConfig(**{field.name: raw[field.name] for field in fields(MethodConfig)})
        return cls(config, read_weights(folder, name), read_vocabulary(folder, config.vocab_size), str(name))

    def save(self, folder: Path) -> None:
        self.write(folder, self.config.to_json(), self.tensors)
        write_vocabulary(folder, self.vocabulary)

    def write(self, folder: Path, config: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        # Cloned because the parts of a fused projection share memory, which safetensors refuses.
        write_tensors(
            folder / "model.safetensors", {k: v.detach().cpu().contiguous().clone() for k, v in tensors.items()}
        )
        dtype = next(tensor.dtype for tensor in tensors.values() if tensor.is_floating_point())
        write_json(folder / "config.json", config | {"dtype": str(dtype).removeprefix("torch.")})
        if self.method is not None:
            write_json(
                folder / METHOD_FILE, {"format_version": FORMAT_VERSION, "drafter": asdict(self.method.settings)}
            )

    @property
    def block_size(self) -> int:
        return self.config.block_size

    def check_fits(self, target: TargetConfig) -> None:
        self.config.check_fits(target, self.name)

    def is_copy(self, name: str, target: Target) -> bool | None:
        """Whether that of `copies` is the target's. A quantized head cannot tell."""
        if not isinstance(layer := getattr(target.decoder, name), nn.Embedding | nn.Linear):
            return None
        tokens, copy = self.copies[name]
        rows = slice(None, None, max(1, len(copy) // 1024))  # a trained one differs all over
        ours, theirs = copy[rows], (layer.weight if tokens is None else layer.weight[tokens])[rows].float().cpu()
        return ours.shape == theirs.shape and bool((ours - theirs).norm() <= COPY_TOLERANCE * theirs.norm())

    def check_copies(self, target: Target) -> None:
        for name in self.copies:
            require(
                self.is_copy(name, target) is not False,
                f"{self.name} has an {name} of its own, which is not supported: use the target that it was trained on.",
            )

    def adapted(self, target: TargetConfig, settings: DrafterSettings | None) -> Self:
        """For a layout that leaves a setting to the target, or whose weights suit other settings too."""
        return self

    def with_full_head(self) -> Self:
        return replace(self, vocabulary=None)

    def new_drafter(self) -> Drafter:
        """Each engine needs its own."""
        if self.method is None:
            return self.own_drafter()
        drafter, name = self.method.drafter(self), type(self.method).__name__
        require(isinstance(drafter, Drafter), f"{name}.drafter must return a new specdec.Drafter, not {drafter!r}.")
        require(
            hasattr(drafter, "block_size"), f"{name}'s drafter has no block_size: call super().__init__, or set it."
        )
        return drafter

    def new_model(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """With the weights, for decoding."""
        if self.method is None:
            with torch.device("meta"):
                model = self.own_model().to(dtype)
            model.to_empty(device=device)
        else:  # built as in training, since it may compute tensors meanwhile
            with device:
                model = self.method._new_model()
            # `to` would make a complex buffer real, such as RoPE's.
            model._apply(lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype))
        self.fill(model)
        return model.requires_grad_(False).eval()

    def fill(self, model: nn.Module) -> None:
        try:
            model.load_state_dict(self.tensors)
        except RuntimeError as error:
            fault = str(error).splitlines()[1].strip(" \t.")[:200]
            raise SpecdecError(f"{self.name} does not fit the model ({fault}): use its code and settings.") from None

    def own_model(self) -> nn.Module:
        """That which the layout stands for."""
        raise SpecdecError(f"{self.name} has lost its {METHOD_FILE}: restore it, or name its class with drafter.code.")

    def own_drafter(self) -> Drafter:
        raise SpecdecError(f"{self.name} has lost its {METHOD_FILE}: restore it, or name its class with drafter.code.")


def read_weights(folder: Path, name: object) -> dict[str, Tensor]:
    tensors = dict(read_tensors(folder))
    finite = all(torch.isfinite(tensor).all() for tensor in tensors.values())
    require(finite, f"{name} has weights that are not finite: train it again.")
    return tensors


def host_copies(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {k: v.detach().to("cpu", dtype if v.is_floating_point() else v.dtype, copy=True) for k, v in tensors.items()}


def drafter_folder(name: str | Path) -> Path:
    """`name` is a hub id, a drafter's folder, or the folder of the run that made it."""
    folder = find_folder(name, [*SMALL_FILES, *WEIGHTS, MASK_EMBEDDING_FILE])
    return folder / "drafter" if not (folder / "config.json").exists() and (folder / "drafter").is_dir() else folder
