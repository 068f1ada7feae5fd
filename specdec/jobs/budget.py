"""What regeneration and training will take, stated before they begin. All of it is counted, and rough."""

import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from statistics import fmean
from time import perf_counter

import torch

from specdec.data.samples import Sample
from specdec.drafters.methods import needs_its_code
from specdec.drafters.trainable import Method
from specdec.drafters.vocabulary import SAMPLED_TOKENS
from specdec.hardware import free_bytes, synchronize
from specdec.jobs.training_job import TrainingJob
from specdec.storage.hub import find_base, find_weights, read_shapes, weight_files
from specdec.targets.config import TargetConfig
from specdec.training.regenerate import Response
from specdec.training.settings import TrainSettings

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
PROMPTS_MEASURED = 64
SHARE_OF_PEAK = 0.5  # of one large product's rate, and of one large copy's, that a model's many small ones reach
SECONDS_PER_LAYER = 50e-6  # a decode step's kernels take this long however little they do
# Per weight in training: itself, its gradient and two moments in float32. A checkpoint lacks the gradient.
TRAINING_BYTES, CHECKPOINT_BYTES = 16, 12
BYTES_PER_LOGIT = {"cross_entropy": 10, "divergence": 60}  # that a loss moves through memory
NEW_TOKENS = 10  # a text of n tokens has about this many times the root of n different ones (Heaps' law)
USUAL_SHARE_OF_PAGE_BOUND = 1 / 3  # a page is bounded by about 6,000 tokens, and a manual's has about 1,750
BYTES_PER_STORED_TOKEN = 12  # of responses.jsonl: its id and its text


@dataclass
class Workload:
    prompts: int
    unanswered: int
    prompt_tokens: float  # on average
    response_tokens: float
    is_bound: bool  # whether that is sampling.max_tokens, since too few responses are known

    @property
    def tokens(self) -> float:
        return self.prompts * (self.prompt_tokens + self.response_tokens)


def state_budget(job: TrainingJob, responses: Mapping[str, Response], trainings: Sequence[TrainingJob] = ()) -> None:
    """Of regenerating for `job`, and then of the `trainings`, which share their features. It is one rank's."""
    if not job.ranks.is_main or not job.own_samples:
        return
    for each in trainings or [job]:
        warn_of_unused_prompts(each)
    work, weights = workload_of(job, responses), count_target_weights(job)
    about = "at most" if work.is_bound else "about"
    answering = f"{work.prompts:,} prompts of about {rough(work.prompt_tokens)} tokens, and {about} "
    answering += f"{rough(work.prompts * work.response_tokens, up=work.is_bound)} response tokens"
    memory: dict[str, float] = {"the target": weights * job.training_dtype.itemsize}
    disk = {"responses": work.unanswered * work.response_tokens * BYTES_PER_STORED_TOKEN}
    times = {f"{about} {{}} to regenerate": regeneration_seconds(job, work, weights)} if work.unanswered else {}
    if trainings:
        train, sizes = job.settings.train, [count_drafter_weights(each.method) for each in trainings]
        layers = {layer for each in trainings for layer in each.settings.train.layers_to_read(each.method)}
        width = job.frontend.config.shape.hidden * (1 if train.fp8_features else job.training_dtype.itemsize)
        if train.features != "online":
            (memory if train.features == "memory" else disk)[f"features ({about})"] = work.tokens * len(layers) * width
        memory["the drafter in training"] = max(sizes) * TRAINING_BYTES
        disk["checkpoints and weights"] = 2 * max(sizes) * CHECKPOINT_BYTES + sum(sizes) * job.training_dtype.itemsize
        costs = [training_cost(each, work, size, weights) for each, size in zip(trainings, sizes, strict=True)]
        times["about {} to train"] = sum(seconds for _, seconds in costs)
        anchors = costs[0][0] * train.anchors * train.accumulation
        answering += f". Training draws about {rough(anchors)} anchors from those"

    log.info("Tokens: %s.", answering)
    log.info("Memory: %s. Free: %s.", listed(memory), listed(free_memory(job)))
    log.info("Disk: %s. Free: %s.", listed(disk), size_of(free_disk := shutil.disk_usage(job.out).free))
    if times:
        durations = " and ".join(words.format(duration(seconds)) for words, seconds in times.items())
        log.info("Time: %s, compiling and evaluation aside.", durations)
    spare = (1 - USUAL_SHARE_OF_PAGE_BOUND) * memory.get("features (at most)", 0) if job.has_pages else 0
    loaded = 0 if job.loaded is None else memory["the target"]
    if sum(memory.values()) - spare > sum(free_memory(job).values()) + loaded:
        log.warning("That may not fit in memory: try train.fp8_features=true, train.features=online or data.max_train.")
    if sum(disk.values()) > free_disk and not job.settings.train.features_dir:
        log.warning("That may not fit on the disk: try another out=, train.features=online or data.max_train.")


def warn_of_unused_prompts(job: TrainingJob) -> None:
    if (used := len(job.split[0])) < job.offered:
        is_capped = used == job.settings.data.max_train
        remedy = "data.max_train=null lifts that limit" if is_capped else "a mix without weights takes them all"
        log.warning(
            "Only %d of %d %s are for training: %s.", used, job.offered, "pages" if job.has_pages else "prompts", remedy
        )


def workload_of(job: TrainingJob, responses: Mapping[str, Response]) -> Workload:
    samples = list(job.own_samples.values())
    served, asked = ([sample for sample in samples if (sample.id in job.served) == wanted] for wanted in (True, False))
    answered = [sample for sample in asked if sample.id in responses]
    is_bound = len(answered) < min(len(asked), PROMPTS_MEASURED)
    if job.has_pages:
        prompt_tokens = float(job.page_tokens)
    else:
        prompt_tokens = fmean(job.lengths.longest([sample]) for sample in spread(samples))
    each_asked = job.params.max_tokens if is_bound else mean_length(answered, responses)
    response_tokens = (len(asked) * each_asked + len(served) * mean_length(served, job.served)) / len(samples)
    return Workload(len(samples), len(asked) - len(answered), prompt_tokens, response_tokens, is_bound)


def mean_length(samples: list[Sample], responses: Mapping[str, Response]) -> float:
    return fmean([len(responses[sample.id].token_ids) for sample in spread(samples)] or [0])


def spread(samples: list[Sample]) -> list[Sample]:
    return samples[:: max(1, len(samples) // PROMPTS_MEASURED)]


def count_target_weights(job: TrainingJob) -> int:
    files = weight_files(find_weights(find_base(job.settings.target.path)[0]))
    return sum(math.prod(shape) for path in files for shape in read_shapes(path).values())


def count_idle_weights(config: TargetConfig) -> int:
    """Those of the experts that a token is not sent to. They cost a large batch bytes, but no arithmetic."""
    if (experts := config.shape.experts) is None:
        return 0
    layers = config.layers - len(experts.dense_layers)
    return layers * (experts.count - experts.per_token) * 3 * config.shape.hidden * experts.intermediate


def count_drafter_weights(method: Method) -> int:
    """Tables with a row for each token are left out: ours are derived from the target's in training."""
    with torch.device("cpu" if needs_its_code(method) else "meta"):  # a user's model may compute as it is built
        return sum(
            weight.numel()
            for weight in method._new_model().parameters()
            if method.target.vocab_size not in weight.shape
        )


def regeneration_seconds(job: TrainingJob, work: Workload, weights: int) -> float:
    config, size = job.frontend.config, job.training_dtype.itemsize
    flops, bandwidth = device_rates(job.device, job.training_dtype)
    batch = min(work.unanswered, job.settings.regenerate.max_batch)
    written = min(work.response_tokens, job.params.max_tokens)  # served responses may be longer
    cached = (work.prompt_tokens + written / 2) * config.layers * config.shape.cached_per_token
    per_token = 2 * (weights - count_idle_weights(config)) / flops
    step = batch * per_token + (weights + batch * cached) * size / bandwidth + config.layers * SECONDS_PER_LAYER
    return work.unanswered * (work.prompt_tokens * per_token + written / batch * step)


def training_cost(job: TrainingJob, work: Workload, weights: int, target_weights: int) -> tuple[float, float]:
    """Its steps and seconds, if every slot of a block passes through the whole drafter."""
    train, config = job.settings.train, job.frontend.config
    flops, bandwidth = device_rates(job.device, job.training_dtype)
    rows = train.anchors * job.method.block_size
    columns, hidden = min(config.vocab_size, softmax_columns(train, work)), config.shape.hidden
    head_passes = 2 if train.loss == "cross_entropy" else 3  # the head is frozen; a divergence has the target's logits
    products = 2 * rows * (3 * weights + head_passes * columns * hidden)
    products += 6 * train.tokens * len(job.method.feature_layers) * hidden**2  # to project the context's features
    products += 2 * (target_weights - count_idle_weights(config)) * train.tokens if train.features == "online" else 0
    moved = rows * columns * BYTES_PER_LOGIT.get(train.loss, BYTES_PER_LOGIT["divergence"]) + weights * TRAINING_BYTES
    step = train.accumulation * (products / flops + moved / bandwidth)
    return (train.steps, train.steps * step) if train.seconds is None else (train.seconds / step, train.seconds)


def softmax_columns(train: TrainSettings, work: Workload) -> float:
    """On average over the steps."""
    if train.vocabulary == "full":
        return math.inf
    seen = NEW_TOKENS * math.sqrt(work.prompts * work.response_tokens)
    return seen + (SAMPLED_TOKENS * (1 - train.sample_after) if train.vocabulary == "sampled" else 0)


@cache
def device_rates(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """The FLOPs and the bytes a second that a model can expect."""
    side = 4096 if device.type == "cuda" else 512
    matrix = torch.rand(side, side, device=device, dtype=dtype, generator=torch.Generator(device))
    block = torch.ones(2**28 if device.type == "cuda" else 2**26, dtype=torch.uint8, device=device)

    def fastest(work: partial) -> float:
        times = []
        for _ in range(4):
            synchronize(device)
            start = perf_counter()
            work()
            synchronize(device)
            times.append(perf_counter() - start)
        return min(times)

    flops = 2 * side**3 / fastest(partial(torch.mm, matrix, matrix))
    return SHARE_OF_PEAK * flops, SHARE_OF_PEAK * 2 * len(block) / fastest(partial(block.add_, 1))


def free_memory(job: TrainingJob) -> dict[str, float]:
    on_gpu = {"the GPU": float(free_bytes(job.device))} if job.device.type == "cuda" else {}
    return on_gpu | {"the host": free_bytes(CPU)}


def listed(sizes: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {size_of(size)}" for name, size in sizes.items())


def rough(number: float, up: bool = False, decimals: int = 0) -> str:
    """To two digits, since more would claim a precision that no estimate here has. A bound is rounded `up`."""
    places = min(decimals, 2 - len(str(int(number))))
    rounded = round(number, places)
    if up and rounded < number:
        rounded += 10**-places
    return f"{rounded:,.{max(places, 0)}f}"


def size_of(size: float) -> str:
    return f"{rough(size / 1e9, decimals=1)} GB" if size >= 1e9 else f"{rough(size / 1e6, up=True)} MB"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{rough(seconds / 3600, decimals=1)} h"
