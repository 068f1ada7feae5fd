"""Which format each layer of a target should have, and how that choice compares with other recipes."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from specdec.errors import require, require_choice, require_positive
from specdec.evaluation.calibration import Calibration, Formats, above_rounding_noise, fitting_formats, layer_index
from specdec.evaluation.fidelity import Judge
from specdec.evaluation.transcripts import Answered, Transcripts
from specdec.hardware import describe_device, free_bytes
from specdec.keys import defaults
from specdec.quant.layers import FORMATS, HEAD, body_layers, check_device, stored_bytes
from specdec.quant.recipe import Recipe, check_fits
from specdec.quant.search import Option, best_upgrades, formats_of, random_upgrades, spend
from specdec.storage.files import require_room
from specdec.storage.journal import Stages
from specdec.targets.fit import gibibytes
from specdec.targets.target import Target

CURVE_SIZES = (0.0, 0.33, 0.37, 0.41, 0.45, 0.5, 0.6, 0.75)  # budgets, as shares of the BF16 bytes
DEFAULTS = defaults("quant/search")


@dataclass
class QuantSettings(Recipe):
    max_size: float = DEFAULTS["max_size"]
    max_kl: float | None = None
    calibrate: bool = DEFAULTS["calibrate"]
    calibration_prompts: int = 64
    sensitivity_prompts: int = 16
    compare: bool = DEFAULTS["compare"]
    decode: bool = True

    def __post_init__(self) -> None:
        require_choice("quant.format", self.format, ("search", *FORMATS))
        require_choice("quant.head", self.head, FORMATS)
        require_positive("quant", self, "max_kl", "calibration_prompts", "sensitivity_prompts")
        require(0 < self.max_size <= 1, f"quant.max_size is {self.max_size}: give a share of the BF16 bytes, up to 1.")
        require(self.max_kl is None or self.format == "search", "quant.max_kl is for a search: use quant=search.")


@dataclass
class Trial:
    name: str
    formats: dict[str, str]
    fp4: bool = False  # round the activations of NVFP4 layers too
    nearest: bool = False  # round each weight to the nearest, without calibration
    decode: bool = True


class Study:
    def __init__(self, target: Target, settings: QuantSettings, stages: Stages) -> None:
        """Makes the checks that need the layers."""
        self.target, self.settings, self.stages = target, settings, stages
        decoder, self.searches = target.decoder, settings.format == "search"
        self.measures_sensitivity = self.searches or settings.compare
        check_device(target.device, decoder.ops)
        self.layers, self.head = body_layers(decoder), {} if settings.head == "bf16" else {HEAD: settings.head}
        self.fixed = settings.named(self.layers) if self.searches else settings.assign(decoder)
        self.fixed.pop(HEAD, None)
        for name, format in (self.fixed | self.head).items():
            check_fits(name, decoder.get_submodule(name).in_features, format)
        self.narrowest = {name: fitting_formats(layer)[0] for name, layer in self.layers.items()}
        self.bf16_bytes = self.bytes_of(dict.fromkeys(self.layers, "bf16"))
        least = self.bytes_of(self.narrowest | self.fixed) / self.bf16_bytes
        require(
            not self.searches or settings.max_kl or least <= settings.max_size,
            f"quant.max_size is {settings.max_size}, and these layers take at least {least + 0.0005:.3f}: raise it.",
        )

    def bytes_of(self, formats: Formats) -> int:
        return sum(
            stored_bytes(self.layers[name].out_features, self.layers[name].in_features, format)
            for name, format in formats.items()
        )

    def formats_to_fit(self) -> dict[str, list[str]]:
        if self.measures_sensitivity:
            return {name: fitting_formats(layer) for name, layer in self.layers.items()}
        return {name: [format] for name, format in self.fixed.items() if format != "bf16"}

    def check_room(self, out: Path) -> None:
        """For the fitted layers and the smallest checkpoint, which is the least that the run can need."""
        wanted, free = self.formats_to_fit(), free_bytes(self.target.device)
        fitted = sum(self.bytes_of({name: format}) for name, formats in wanted.items() for format in formats)
        fewer = "quant=fp8 or quant=nvfp4, which hold one format, or " if self.measures_sensitivity else ""
        require(
            fitted <= free,
            f"The rounded layers need {gibibytes(fitted)} of memory beside the original, and {gibibytes(free)} is "
            f"free: try {fewer}a device with more.",
        )
        if not self.stages:  # else some of it is on the disk already
            embeddings = 2 * self.target.decoder.embed_tokens.weight.numel()
            checkpoint = self.bytes_of(self.narrowest | self.fixed) + embeddings
            require_room(out, checkpoint + fitted * self.settings.calibrate, "Quantizing")

    def calibrate(self, seen: list[Answered], held_out: list[Answered]) -> None:
        """Sensitivity gets prompts of its own where there are enough: the rounding is fitted to the others."""
        settings, fitted = self.settings, self.settings.calibration_prompts
        self.calibration_set = Transcripts(self.target, seen[:fitted])
        self.final_judge = Judge(Transcripts(self.target, held_out))
        wanted = self.formats_to_fit() | {name: [format] for name, format in self.head.items()}
        self.calibration = Calibration(
            self.calibration_set, wanted, settings.calibrate, settings.fp8_activations, self.stages
        )
        self.kl: dict[tuple[str, str], float] = {}
        if self.measures_sensitivity:
            self.judge = Judge(Transcripts(self.target, seen[fitted:] or seen[: settings.sensitivity_prompts]))
            self.kl = self.calibration.sensitivities(self.judge)

    def options(self) -> dict[str, list[Option]]:
        fixed, options = self.fixed if self.searches else {}, {}
        net = self.kl if self.target.dtype.itemsize > 2 else above_rounding_noise(self.kl)
        for name, layer in self.layers.items():
            formats = [fixed[name]] if name in fixed else [*fitting_formats(layer), "bf16"]
            options[name] = [Option(f, self.bytes_of({name: f}), net.get((name, f), 0.0)) for f in formats]
        return options

    def choose(self) -> dict[str, str]:
        if not self.searches:
            return self.fixed
        options, max_kl = self.options(), self.settings.max_kl
        upgrades = best_upgrades(options)
        if max_kl is None:
            return formats_of(spend(options, upgrades, self.settings.max_size * self.bf16_bytes))

        def is_enough(count: int) -> bool:  # measured, since layers' KLs add up only roughly
            formats = formats_of(spend(options, upgrades[:count]))
            return self.calibration.fidelity(formats | self.head, self.judge).kl <= max_kl

        count = bisect_left(range(len(upgrades) + 1), True, key=is_enough)
        require(count <= len(upgrades), f"The head and the named layers alone exceed quant.max_kl={max_kl}: raise it.")
        return formats_of(spend(options, upgrades[:count]))

    def describe(self, formats: dict[str, str]) -> dict[str, Any]:
        """The content of quantization.json, up to its comparisons."""
        sets = {"calibration": self.calibration_set, "held_out": self.final_judge.transcripts}
        sets |= {"sensitivity": self.judge.transcripts} if self.kl else {}
        layers = [
            {
                "name": name,
                "index": layer_index(name),
                "kind": name.split(".", 3)[3],
                "shape": [layer.out_features, layer.in_features],
                "format": formats[name],
                "bytes": self.bytes_of({name: formats[name]}),
                "bf16_bytes": self.bytes_of({name: "bf16"}),
                "sensitivity": {format: self.kl.get((name, format)) for format in FORMATS[1:]},
            }
            for name, layer in self.layers.items()
        ]
        return {
            "device": describe_device(self.target.device),
            "dtype": str(self.target.dtype).removeprefix("torch."),
            "settings": asdict(self.settings),
            "fp4_activations": self.target.decoder.execution.rounds_to_fp4(self.target.device),
            "data": {name: {"prompts": texts.prompts, "tokens": texts.tokens} for name, texts in sets.items()},
            "bf16_bytes": self.bf16_bytes,
            **self.size_of(formats),
            "layers": layers,
            "curve": self.curve() if self.settings.compare else [],
        }

    def size_of(self, formats: Formats) -> dict[str, Any]:
        return {"bytes": self.bytes_of(formats), "size": self.bytes_of(formats) / self.bf16_bytes}

    def curve(self) -> list[dict[str, Any]]:
        options, points = self.options(), {}
        for size in CURVE_SIZES:
            choice = spend(options, best_upgrades(options), size * self.bf16_bytes)
            if (total := self.bytes_of(formats := formats_of(choice))) not in points:
                found = self.stages.recall(f"curve at {total}", partial(self.fidelity, formats))
                points[total] = self.size_of(formats) | {"predicted_kl": sum(o.kl for o in choice.values())} | found
        return [points[total] for total in sorted(points)]

    def fidelity(self, formats: dict[str, str]) -> dict[str, float]:
        return asdict(self.calibration.fidelity(formats | self.head, self.final_judge))

    def trials(self, formats: dict[str, str], seed: int) -> Iterator[Trial]:
        """The chosen `formats`, and the recipes to show beside them."""
        yield Trial("result", formats)
        if "nvfp4" in (formats | self.head).values():
            yield Trial("result_fp4_activations", formats, fp4=True)
        if self.settings.compare:
            options, fp4 = self.options(), self.target.decoder.execution.rounds_to_fp4(self.target.device)
            rival = spend(options, random_upgrades(options, seed), self.bytes_of(formats))
            yield Trial("random", formats_of(rival), fp4=fp4, decode=False)
            yield Trial("bf16", dict.fromkeys(self.layers, "bf16"))
            yield Trial("fp8", dict.fromkeys(self.layers, "fp8"))
            yield Trial("nvfp4", self.narrowest)
            yield Trial("nvfp4_fp4_activations", self.narrowest, fp4=True)
            yield Trial("nvfp4_nearest", self.narrowest, nearest=True, decode=False)
            yield Trial("nvfp4_nearest_fp4_activations", self.narrowest, fp4=True, nearest=True, decode=False)

    def measure(self, trial: Trial, decode: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
        """`decode` takes a label, and gives the figures of decoding with the target as it then is."""
        execution = replace(self.target.decoder.execution, fp4_activations=trial.fp4)
        formats = {} if trial.name == "bf16" else trial.formats | self.head
        row = {"name": trial.name, "fp4_activations": trial.fp4} | self.size_of(trial.formats)
        with self.calibration.applied(formats, execution, trial.nearest):
            row |= asdict(self.final_judge.measure())
            if trial.decode and self.settings.decode:
                return row | decode(trial.name)
        return row | dict.fromkeys(("text_similarity", "identical", "acceptance_length"))
