"""A drafter in training: its objective, its batches and one step."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from specdec.drafters.checkpoint import Checkpoint
from specdec.drafters.losses import batch_weight
from specdec.drafters.trainable import TrainingBatch
from specdec.errors import require
from specdec.training.batches import Lane, idle_batch, training_batches
from specdec.training.checkpoints import TrainingState
from specdec.training.checks import check_model
from specdec.training.examples import Examples
from specdec.training.objective import Objective
from specdec.training.optimizers import learning_rate
from specdec.training.ranks import Ranks, launched_with
from specdec.training.settings import TrainSettings
from specdec.training.update import CapturedStep, Update
from specdec.training.zero import ZeroUpdate


class Trainer:
    """Step n depends only on the seed, the weights and the moments, so those are all that resuming needs."""

    def __init__(
        self,
        objective: Objective,
        settings: TrainSettings,
        examples: Examples,
        seed: int,
        ranks: Ranks,
        resumed: TrainingState | None = None,
    ) -> None:
        self.objective, self.settings, self.seed, self.ranks = objective, settings, seed, ranks
        self.device, self.step, self.tokens = objective.device, resumed.step if resumed else 0, 0
        self.steps = settings.steps  # in all; under train.seconds the loop keeps it up to date
        self.lane_count = ranks.count * settings.accumulation
        method, self.softmax = objective.method, objective.setup.softmax
        stored = {renamed(key, method.former_names): x for key, x in resumed.tensors.items()} if resumed else {}
        check_model(objective)
        if resumed:
            restore_weights(objective, stored, resumed.step)
        if settings.compile:
            objective.compile_parts()
            if ranks.count > 1:  # cutting graphs at DDP's buckets fails on FlexAttention, and ours are a layer each
                torch._dynamo.config.optimize_ddp = False
        if settings.activation_checkpointing:
            objective.recompute_parts()

        sharded = ranks.group is not None and launched_with("DEEPSPEED")
        self.update = (ZeroUpdate if sharded else Update)(objective, settings)
        self.alone = self.lane_count == 1 and ranks.group is None
        captures = settings.compile and self.alone and method.graph_safe
        self.whole_step = CapturedStep(self.update, self.device) if captures else self.update

        idle = idle_batch(
            (len(objective.setup.layers_read), method.target.shape.hidden), method.block_size, self.device
        )
        sizes = settings.tokens, settings.anchors, method.block_size
        batches = partial(training_batches, examples, *sizes, seed, self.device, even=settings.even_anchors)
        self.lanes: dict[int, Iterator[TrainingBatch]] = {
            index: batches(Lane(index, self.lane_count), self.step) or repeat(idle)
            for index in range(ranks.index, self.lane_count, ranks.count)
        }
        if resumed:
            self.update.restore_moments(stored, resumed.step, idle)

    def take_step(self) -> dict[str, Tensor]:
        """Figures on the device, valid until the next step. Their sum over the ranks is the step's."""
        self.step += 1
        self.update.rate.fill_(learning_rate(self.step, self.steps, self.settings))
        if self.step > self.settings.sample_after * self.steps:
            self.softmax.sample(self.step)
        else:
            self.softmax.keep_to_seen()
        batches = {lane: next(batches) for lane, batches in self.lanes.items()}
        self.tokens += sum(batch.num_tokens for batch in batches.values())
        if self.alone:
            self.seed_dropout(0)
            return self.whole_step(batches[0])

        # Batches fill their slots unequally, so a plain mean would differ from one large batch.
        weights = {lane: batch_weight(batch.filled, self.settings.decay_gamma) for lane, batch in batches.items()}
        total = float(self.ranks.sum(torch.tensor(sum(weights.values()), dtype=torch.float64)))
        sums: dict[str, Tensor] = {}
        for lane, batch in batches.items():
            self.seed_dropout(lane)
            share = weights[lane] / total
            for name, figure in self.update(batch, share * self.lane_count).items():
                part = figure / self.ranks.count if name == "gradient_norm" else figure * share
                sums[name] = sums[name] + part if name in sums else part
        return sums

    def seed_dropout(self, lane: int) -> None:
        """A CUDA graph, too, takes the generator's seed anew at each replay."""
        on_gpu = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        generator.manual_seed(int(np.random.SeedSequence([self.seed, self.step, lane]).generate_state(1)[0]))

    def state(self) -> dict[str, Tensor]:
        """All that resuming needs, on the main rank's host. All ranks must call it."""
        # A loss may move frozen weights itself, such as a teacher that is a running mean.
        frozen = {name: weight for name, weight in self.objective.named_parameters() if not weight.requires_grad}
        with self.update.whole_weights() if frozen else nullcontext():
            untrained = (frozen | self.objective.saved_buffers()).items()
            tensors = {f"weight/{name}": tensor.detach().to("cpu", copy=True) for name, tensor in untrained}
        return self.update.state(self.ranks.is_main) | tensors

    def drafter(self, full_head: bool) -> Checkpoint | None:
        """On the main rank. All ranks must call it."""
        with self.update.whole_weights():
            if not self.ranks.is_main:
                return None
            checkpoint = self.objective.checkpoint(self.objective.dtype)
        return checkpoint.with_full_head() if full_head else checkpoint


def renamed(key: str, former_names: Mapping[str, str]) -> str:
    kind, _, name = key.partition("/")
    old = next((old for old in former_names if name.startswith(old)), None)
    return key if old is None else f"{kind}/{former_names[old]}{name.removeprefix(old)}"


@torch.no_grad()
def restore_weights(objective: Objective, stored: Mapping[str, Tensor], step: int) -> None:
    # The checkpoints of 0.1.0 hold no frozen weights.
    weights = ((name, x) for name, x in objective.named_parameters() if x.requires_grad or f"weight/{name}" in stored)
    for name, tensor in (*weights, *objective.saved_buffers().items()):
        fits = (key := f"weight/{name}") in stored and stored[key].shape == tensor.shape
        require(fits, f"The checkpoint of step {step} does not fit {name}: delete its folder to start anew.")
        tensor.copy_(stored[key])
