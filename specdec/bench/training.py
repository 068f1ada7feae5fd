"""The `training` suite: real steps with online features and the full vocabulary, on random weights and tokens."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import nn

from specdec.bench.shapes import drafter_config, random_target
from specdec.data.samples import TextSample
from specdec.drafters.dflash.method import DFlash2Method, DFlashMethod
from specdec.drafters.settings import DrafterSettings
from specdec.drafters.trainable import TrainingSetup
from specdec.engine.settings import EngineSettings
from specdec.errors import require, require_choice, require_positive
from specdec.hardware import choose_dtype, describe_device, synchronize
from specdec.keys import PathText, defaults
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import Target
from specdec.training.examples import channel_scales
from specdec.training.objective import Objective
from specdec.training.online import FeatureReader, OnlineExamples
from specdec.training.ranks import Ranks
from specdec.training.regenerate import Response
from specdec.training.settings import TrainSettings
from specdec.training.trainer import Trainer
from specdec.training.update import EAGER_STEPS

# Dense BF16 TFLOP/s, as rated for the SXM cards, by the name that the driver gives.
RATED = {"NVIDIA H100 80GB HBM3": 989.0, "NVIDIA H200": 989.0}
WARM_UP_STEPS = EAGER_STEPS + 2
SEQUENCES = 4


@dataclass
class TrainingBenchSettings:
    shape: PathText
    tokens: int
    anchors: int
    steps: int
    optimizer: str
    activation_checkpointing: bool

    def __post_init__(self) -> None:
        require_positive("training", self, "anchors", "steps")
        require(self.tokens >= 4, f"training.tokens is {self.tokens}: give 4 or more.")
        require_choice("training.optimizer", self.optimizer, ("adamw", "muon"))


@torch.enable_grad()
def time_training(settings: TrainingBenchSettings, device: torch.device) -> list[dict[str, Any]]:
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    target = random_target(settings.shape, device, choose_dtype("auto", device))
    trainer = new_trainer(target, settings)
    for _ in range(WARM_UP_STEPS):
        trainer.take_step()
    synchronize(device)
    trainer.tokens, start = 0, perf_counter()
    for _ in range(settings.steps):
        figures = trainer.take_step()
    synchronize(device)
    seconds, tokens = (perf_counter() - start) / settings.steps, trainer.tokens // settings.steps
    require(figures["loss"].isfinite(), f"The loss on {settings.shape} is not finite, so its timing means nothing.")

    flops = sum(matrix_flops(target, trainer.objective, tokens, settings.anchors).values())
    row = {"weights": "random", "tokens": tokens, "anchors": settings.anchors, "milliseconds": seconds * 1e3}
    row |= {"TFLOP": flops / 1e12, "TFLOP/s": flops / seconds / 1e12}
    if on_gpu:
        row["peak_GB"] = torch.cuda.max_memory_allocated(device) / 1e9
        row["peak_reserved_GB"] = torch.cuda.max_memory_reserved(device) / 1e9
    if rated := RATED.get(describe_device(device)):
        row["share_of_rated"] = flops / seconds / 1e12 / rated
    return [row | {"share_of_matmul": flops / seconds / matmul_rate(8192 if on_gpu else 256, target)}]


def new_trainer(target: Target, own: TrainingBenchSettings) -> Trainer:
    settings = TrainSettings(
        steps=WARM_UP_STEPS + own.steps,
        tokens=own.tokens,
        anchors=own.anchors,
        optimizer=own.optimizer,
        learning_rate=6e-4,
        weight_decay=0.1,
        warmup=0.04,
        cooldown=0.8,
        clip=1.0,
        slot_weights="decay",
        vocabulary="full",
        feature_dropout=0.0,
        fp8_features=False,
        dtype="fastest",
        compile=target.device.type == "cuda",
        log_every=1,
        activation_checkpointing=own.activation_checkpointing,
    )
    config, prompt_length = drafter_config(own.shape), own.tokens // 4
    samples, responses = {}, {}
    for number, ids in enumerate(torch.randint(config.vocab_size, (SEQUENCES, own.tokens + 1)).tolist()):
        sample = samples[number] = TextSample.from_prompt(ids[:prompt_length], str(number))
        responses[sample.id] = Response(sample.id, sample.name, ids[prompt_length:], "", "length")
    engine = EngineSettings(max_batch=1, max_len=own.tokens + 1)
    reader = FeatureReader(target, engine, config.target_layer_ids, own.tokens, fp8=False)

    def encode(chosen: Any) -> list[tuple[Any, EncodedPrompt]]:
        return [(sample, EncodedPrompt(sample.prompt())) for sample in chosen]

    examples = OnlineExamples(reader, samples, responses, encode)
    scales = channel_scales(examples, (len(config.target_layer_ids), config.shape.hidden), target.device, Ranks())
    setup = TrainingSetup(target, settings, config.target_layer_ids, scales, None, config.mask_token_id)
    keys: dict[str, Any] = defaults("drafter/dflash2") | {"block_size": config.block_size, "layers": 1}
    drafter = DrafterSettings(**keys)
    method = (DFlash2Method if config.is_dflash2 else DFlashMethod)(target=target.config, settings=drafter)
    method.config, method.feature_layers = config, config.target_layer_ids
    objective = Objective(method, setup)
    for weight in objective.parameters():
        if weight.ndim == 2 and not weight.any():  # a GPU runs faster on zeros
            nn.init.normal_(weight, std=0.1 * weight.shape[1] ** -0.5)
    return Trainer(objective, settings, examples, 0, Ranks())


def matrix_flops(target: Target, objective: Objective, tokens: int, anchors: int) -> dict[str, int]:
    """Of the linear layers in a step. Attention, recurrence, the selector and the optimizer count for nothing."""
    config, drafter = objective.drafter.config, objective.drafter

    def size(module: nn.Module) -> int:
        return sum(part.weight.numel() for part in module.modules() if isinstance(part, nn.Linear))

    context = len(drafter.layers) * config.shape.hidden * sum(config.shape.qkv_sizes[1:])
    # A weight takes 2 per row in forward, 2 for its own gradient and 2 for its input's.
    return {
        "target": 2 * tokens * size(target.decoder.layers),
        "drafter": 6 * anchors * config.block_size * size(drafter.layers)
        + tokens * (6 * context + 4 * size(drafter.fc)),
        "head": 4 * anchors * (config.block_size - 1) * objective.setup.softmax.head.numel(),
    }


def matmul_rate(size: int, target: Target, repeats: int = 50) -> float:
    """FLOP/s of one large product, which is the most that the device really gives."""
    a, b = torch.randn(2, size, size, device=target.device, dtype=target.dtype)
    out = a @ b
    synchronize(target.device)
    start = perf_counter()
    for _ in range(repeats):
        torch.mm(a, b, out=out)
    synchronize(target.device)
    return 2 * size**3 * repeats / (perf_counter() - start)
