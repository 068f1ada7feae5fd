"""The stages of `specdec quantize`: calibration, the choice of formats, and the comparisons."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from specdec.data.loops import is_loop
from specdec.data.samples import Sample
from specdec.engine.engine import Engine
from specdec.engine.output import Output
from specdec.errors import require, require_choice, require_positive
from specdec.evaluation.calibration import Calibration, Formats, above_rounding_noise, fitting_formats, layer_index
from specdec.evaluation.fidelity import Judge, acceptance_length, compare_texts
from specdec.evaluation.transcripts import Answered, Transcripts
from specdec.hardware import describe_device
from specdec.jobs.job import Job
from specdec.keys import defaults
from specdec.progress import progress_bar
from specdec.quant.layers import FORMATS, HEAD, body_layers, check_device, stored_bytes
from specdec.quant.recipe import Recipe, check_fits
from specdec.quant.search import Option, best_upgrades, formats_of, random_upgrades, spend
from specdec.storage.files import require_room
from specdec.storage.journal import Stage, Stages
from specdec.targets.frontend import EncodedPrompt

CURVE_SIZES = (0.0, 0.33, 0.37, 0.41, 0.45, 0.5, 0.6, 0.75)  # budgets, as shares of the BF16 bytes
TOKENS_BETWEEN_LOOP_CHECKS = 256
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


class Study:
    def __init__(self, job: Job, settings: QuantSettings, stages: Stages) -> None:
        """Makes the checks that need the layers."""
        self.job, self.settings, self.stages = job, settings, stages
        job.new_drafter()  # this and the split may be refused, so they come before the weights are read
        self.split = job.split
        self.target = job.target(job.decoding_dtype)
        decoder, self.searches = self.target.decoder, settings.format == "search"
        check_device(job.device, decoder.ops)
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

    def calibrate(self) -> None:
        """Sensitivity gets prompts of its own where there are enough: the rounding is fitted to the others."""
        settings, (training, held_out) = self.settings, self.split
        measures = self.searches or settings.compare
        if measures:
            wanted = {name: fitting_formats(layer) for name, layer in self.layers.items()}
        else:
            wanted = {name: [format] for name, format in self.fixed.items() if format != "bf16"}
        self.check_room(wanted)
        fitted = settings.calibration_prompts
        seen, self.held_out = self.answers(
            training[: fitted + measures * settings.sensitivity_prompts], held_out[: self.job.settings.evaluate.prompts]
        )
        self.calibration_set = Transcripts(self.target, seen[:fitted])
        self.final_judge = Judge(Transcripts(self.target, self.held_out))
        wanted |= {name: [format] for name, format in self.head.items()}
        self.calibration = Calibration(
            self.calibration_set, wanted, settings.calibrate, settings.fp8_activations, self.stages
        )
        self.kl: dict[tuple[str, str], float] = {}
        if measures:
            self.judge = Judge(Transcripts(self.target, seen[fitted:] or seen[: settings.sensitivity_prompts]))
            self.kl = self.calibration.sensitivities(self.judge)

    def check_room(self, wanted: Mapping[str, list[str]]) -> None:
        """For the fitted layers and the smallest checkpoint, which is the least that the run can need."""
        if not self.stages:  # else some of it is on the disk already
            fitted = sum(self.bytes_of({name: format}) for name, formats in wanted.items() for format in formats)
            embeddings = 2 * self.target.decoder.embed_tokens.weight.numel()
            checkpoint = self.bytes_of(self.narrowest | self.fixed) + embeddings
            require_room(self.job.out, checkpoint + fitted * self.settings.calibrate, "Quantizing")

    def answers(self, *parts: list[Sample]) -> list[list[Answered]]:
        """Loops are left out, unless there is nothing else: they are easy to predict, and would flatter the result."""
        job, encoded = self.job, list(self.job.encode([sample for part in parts for sample in part]))
        for ids in (part_ids := [{sample.id for sample in part} for part in parts]):
            require(any(s.id in ids for s, _ in encoded), "Too few prompts could be read: see the lines above.")
        stages, names = self.stages, [f"response {number} to {s.id}" for number, (s, _) in enumerate(encoded)]
        if missing := {number: prompt for number, (_, prompt) in enumerate(encoded) if names[number] not in stages}:
            engine = job.engine_for([sample for sample, _ in encoded])
            sized = replace(engine, max_batch=min(job.settings.regenerate.max_batch, len(missing)))
            for number, output in self.answer(Engine(self.target, None, sized), missing, "Answering"):
                stages.append(Stage(names[number], output.token_ids))
        rows = [(sample.id, (prompt, stages[name].result)) for (sample, prompt), name in zip(encoded, names)]
        groups = [[row for own, row in rows if own in ids] for ids in part_ids]
        return [[row for row in group if not is_loop(row[1], job.has_pages)] or group for group in groups]

    def answer(self, engine: Engine, prompts: Mapping[int, EncodedPrompt], label: str) -> Iterator[tuple[int, Output]]:
        """Each prompt's number, which seeds it, and its output as it ends. A response that loops is cut short."""
        numbers, checks = list(prompts), [0] * len(prompts)
        with progress_bar(label, len(prompts)) as advance:
            for index, output in engine.stream(list(prompts.values()), map(self.job.params.for_request, numbers)):
                if output.finish_reason is not None:
                    yield numbers[index], output
                    advance("")
                elif (due := len(output.token_ids) // TOKENS_BETWEEN_LOOP_CHECKS) > checks[index]:
                    checks[index] = due
                    if is_loop(output.token_ids, self.job.has_pages):
                        engine.abort(output)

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

    def describe(self, formats: dict[str, str], compared_with: str) -> dict[str, Any]:
        """The content of quantization.json. `compared_with` is a hash of the drafter and the engine's settings."""
        sets = {"calibration": self.calibration_set, "held_out": self.final_judge.transcripts}
        sets |= {"sensitivity": self.judge.transcripts} if self.kl else {}
        layers = [
            {
                "name": name,
                "index": layer_index(name),
                "kind": name.rpartition(".")[2],
                "shape": [layer.out_features, layer.in_features],
                "format": formats[name],
                "bytes": self.bytes_of({name: formats[name]}),
                "bf16_bytes": self.bytes_of({name: "bf16"}),
                "sensitivity": {format: self.kl.get((name, format)) for format in FORMATS[1:]},
            }
            for name, layer in self.layers.items()
        ]
        return {
            "device": describe_device(self.job.device),
            "dtype": str(self.target.dtype).removeprefix("torch."),
            "settings": asdict(self.settings),
            "fp4_activations": self.target.decoder.execution.rounds_to_fp4(self.job.device),
            "data": {name: {"prompts": own.prompts, "tokens": own.tokens} for name, own in sets.items()},
            "bf16_bytes": self.bf16_bytes,
            **self.size_of(formats),
            "layers": layers,
            "curve": self.curve() if self.settings.compare else [],
            "comparisons": self.comparisons(formats, compared_with),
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

    def comparisons(self, formats: dict[str, str], compared_with: str) -> list[dict[str, Any]]:
        def compare(name: str, *arguments: Any, **options: Any) -> dict[str, Any]:
            stage = f"comparison {name} with {compared_with}"
            return self.stages.recall(stage, partial(self.compare, name, *arguments, **options))

        rows = [compare("result", formats)]
        if "nvfp4" in (formats | self.head).values():
            rows.append(compare("result_fp4_activations", formats, fp4=True))
        if self.settings.compare:
            options, fp4 = self.options(), self.target.decoder.execution.rounds_to_fp4(self.job.device)
            rival = spend(options, random_upgrades(options, self.job.settings.seed), self.bytes_of(formats))
            rows += [
                compare("random", formats_of(rival), fp4=fp4, decode=False),
                compare("bf16", dict.fromkeys(self.layers, "bf16")),
                compare("fp8", dict.fromkeys(self.layers, "fp8")),
                compare("nvfp4", self.narrowest),
                compare("nvfp4_fp4_activations", self.narrowest, fp4=True),
                compare("nvfp4_nearest", self.narrowest, nearest=True, decode=False),
                compare("nvfp4_nearest_fp4_activations", self.narrowest, fp4=True, nearest=True, decode=False),
            ]
        return rows

    def compare(
        self, name: str, formats: dict[str, str], fp4: bool = False, nearest: bool = False, decode: bool = True
    ) -> dict[str, Any]:
        execution = replace(self.target.decoder.execution, fp4_activations=fp4)
        row = {"name": name, "fp4_activations": fp4} | self.size_of(formats)
        with self.calibration.applied({} if name == "bf16" else formats | self.head, execution, nearest):
            row |= asdict(self.final_judge.measure()) | dict.fromkeys(
                ("text_similarity", "identical", "acceptance_length")
            )
            return row | self.decode(name) if decode and self.settings.decode else row

    def decode(self, label: str) -> dict[str, Any]:
        prompts, responses = zip(*self.held_out)
        drafter = self.job.new_drafter()
        engine = self.job.engine_for(self.split[1][: self.job.settings.evaluate.prompts])
        sized = replace(engine.steady(), max_batch=min(engine.max_batch, len(prompts)))
        answered = dict(self.answer(Engine(self.target, drafter, sized), dict(enumerate(prompts)), f"Decoding {label}"))
        outputs = [answered[number] for number in range(len(prompts))]
        text_of = self.target.frontend.decode
        texts = compare_texts([text_of(ids) for ids in responses], [text_of(output.token_ids) for output in outputs])
        acceptance = None if drafter is None else acceptance_length(outputs, self.job.has_pages)
        return texts | {"acceptance_length": acceptance}
