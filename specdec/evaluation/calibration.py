"""Each layer of a target rounded to each format, to be tried in any mix."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from specdec.evaluation.fidelity import Fidelity, Judge
from specdec.evaluation.transcripts import Pass, Transcripts
from specdec.layers.linear import Linear
from specdec.ops.formats import BLOCK, InputFormat, Quantized
from specdec.progress import progress_bar
from specdec.quant.layers import HEAD, Execution, RoundedLayer, body_layers
from specdec.quant.rounding import InputStatistics, nvfp4_scale, round_calibrated, round_to_nearest
from specdec.quant.writing import read_matrix, write_matrix
from specdec.storage.journal import Stage, Stages

Formats = Mapping[str, str]  # by layer; one that is left out stays as it is
PROMPT_WEIGHT = 0.1  # against a response's token; a prompt's reaches the output only through its keys and values


def layer_index(name: str) -> int:
    return int(name.split(".")[1])


def fitting_formats(layer: Linear) -> list[str]:
    return ["nvfp4", "fp8"] if layer.in_features % BLOCK == 0 else ["fp8"]


def above_rounding_noise(sensitivities: Mapping[tuple[str, str], float]) -> dict[tuple[str, str], float]:
    """Each KL less the least at its depth.

    In 16 bits, any change to a layer makes all later ones round differently. A recipe pays that KL once, and counting
    it for each layer would make every small one seem worth keeping in BF16.
    """
    floors: dict[int, float] = {}
    for (name, _), kl in sensitivities.items():
        floors[layer_index(name)] = min(kl, floors.get(layer_index(name), kl))
    return {trial: kl - floors[layer_index(trial[0])] for trial, kl in sensitivities.items()}


def token_weights(group: Pass) -> Tensor:
    weights = torch.full((len(group.embeddings),), PROMPT_WEIGHT, device=group.scored.device)
    return weights.index_fill_(0, group.scored, 1)


def watch(seen: InputStatistics, weights_by_pass: Iterator[Tensor], _layer: object, inputs: tuple) -> None:
    x, weights = inputs[0], next(weights_by_pass)
    seen.add(x, weights.repeat_interleave(len(x) // len(weights)))  # a token has a row for each of its experts


class Calibration:
    def __init__(
        self,
        transcripts: Transcripts,
        wanted: Mapping[str, list[str]],
        calibrated: bool,
        fp8_activations: bool,
        stages: Stages,
    ) -> None:
        """Rounds the layers to their `wanted` formats. It goes by depth, and so holds few layers' statistics."""
        self.decoder, self.calibrated, self.fp8_activations = transcripts.decoder, calibrated, fp8_activations
        self.stages = stages
        self.originals = body_layers(self.decoder) | {HEAD: self.decoder.lm_head}
        self.rounded: dict[tuple[str, str], RoundedLayer] = {}
        states, device = transcripts.inputs(), transcripts.target.device
        weights = [token_weights(group) for group in transcripts.passes]
        with progress_bar("Calibrating", len(self.decoder.layers)) as advance:
            for index in range(len(self.decoder.layers)):
                names = [name for name in wanted if name != HEAD and layer_index(name) == index]
                seen = {name: InputStatistics.empty(self.originals[name].in_features, device) for name in names}
                with ExitStack() as hooks:
                    for name in names:
                        hook = partial(watch, seen[name], iter(weights))
                        hooks.enter_context(self.originals[name].register_forward_pre_hook(hook))
                    states = transcripts.advance(states, index, index + 1)
                for name in names:
                    self.round(name, wanted[name], seen[name])
                advance("")
        if HEAD in wanted:
            statistics = InputStatistics.empty(self.decoder.lm_head.in_features, device)
            statistics.add(transcripts.final_states(states, len(self.decoder.layers)))
            self.round(HEAD, wanted[HEAD], statistics)

    def round(self, name: str, formats: list[str], seen: InputStatistics) -> None:
        weight = self.originals[name].weight
        for format in formats:
            matrix = self.fitted(name, format, seen) if self.calibrated else round_to_nearest(weight, format)
            inputs = InputFormat(nvfp4_scale(seen.peak)) if format == "nvfp4" else InputFormat()
            self.rounded[name, format] = RoundedLayer(
                matrix, inputs if format == "nvfp4" or self.fp8_activations else None
            )

    def fitted(self, name: str, format: str, seen: InputStatistics) -> Quantized:
        """Fitting takes far longer than gathering `seen`, so each result is kept beside the stages."""
        weight, path = self.originals[name].weight, self.stages.path.with_name(f"{name}.{format}.safetensors")
        if path.name in self.stages and path.exists():
            return read_matrix(path, weight.device, weight.dtype)
        matrix = round_calibrated(weight, format, seen)
        write_matrix(path, matrix)
        self.stages.append(Stage(path.name, None))
        return matrix

    def layers(self, formats: Formats, nearest: bool = False) -> dict[str, RoundedLayer]:
        layers = {name: self.rounded[name, format] for name, format in formats.items() if format != "bf16"}
        for name in layers if nearest else ():
            layers[name] = RoundedLayer(
                round_to_nearest(self.originals[name].weight, formats[name]), layers[name].inputs
            )
        return layers

    @contextmanager
    def applied(self, formats: Formats, execution: Execution, nearest: bool = False) -> Iterator[None]:
        """Within this, the target is the one that a checkpoint with these formats would give."""
        layers, decoder = self.layers(formats, nearest), self.decoder
        try:
            for name, layer in layers.items():
                decoder.set_submodule(name, execution.build(layer, self.originals[name].bias, decoder.ops))
            yield
        finally:
            for name in layers:
                decoder.set_submodule(name, self.originals[name])

    def fidelity(self, formats: Formats, judge: Judge) -> Fidelity:
        with self.applied(formats, self.decoder.execution):
            return judge.measure()

    def sensitivities(self, judge: Judge) -> dict[tuple[str, str], float]:
        """The KL at the output with one layer in one format. Each trial starts from the states before its layer."""
        trials = [trial for trial in self.rounded if trial[0] != HEAD]
        states, start, found = judge.transcripts.inputs(), 0, {}
        with progress_bar("Sensitivity", len(trials)) as advance:
            for name, format in trials:
                states, start = judge.transcripts.advance(states, start, layer_index(name)), layer_index(name)
                if (stage := f"sensitivity of {name} in {format}") not in self.stages:
                    with self.applied({name: format}, self.decoder.execution):
                        self.stages.append(Stage(stage, judge.measure(states, start).kl))
                found[name, format] = self.stages[stage].result
                advance("")
        return found
