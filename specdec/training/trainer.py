"""A drafter in training: its objective, its batches and one step."""

from collections.abc import Iterator
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from specdec.drafters.losses import batch_weight
from specdec.drafters.methods import new_method
from specdec.drafters.settings import DrafterSettings
from specdec.drafters.trainable import Checkpoint, Objective, TrainingBatch, TrainingSetup
from specdec.drafters.vocabulary import seen_tokens
from specdec.errors import require
from specdec.targets.target import Target
from specdec.training.batches import Lane, idle_batch, training_batches
from specdec.training.capture import CapturedStep
from specdec.training.checkpoints import TrainingState
from specdec.training.examples import Examples, channel_scales
from specdec.training.optimizers import learning_rate
from specdec.training.ranks import Ranks, launched_with
from specdec.training.settings import TrainSettings
from specdec.training.update import Update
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
        self.device, self.step, self.tokens = objective.head.device, resumed.step if resumed else 0, 0
        self.lane_count = ranks.count * settings.accumulation
        if resumed:
            restore_weights(objective, resumed)
        if settings.compile:
            objective.compile_parts()
            if ranks.count > 1:  # cutting graphs at DDP's buckets fails on FlexAttention, and ours are a layer each
                torch._dynamo.config.optimize_ddp = False
        if settings.activation_checkpointing:
            objective.recompute_layers()

        sharded = ranks.group is not None and launched_with("DEEPSPEED")
        self.update = (ZeroUpdate if sharded else Update)(objective, settings)
        self.alone = self.lane_count == 1 and ranks.group is None
        self.whole_step = CapturedStep(self.update, self.device) if settings.compile and self.alone else self.update

        idle = idle_batch((len(objective.layers_read), objective.hidden), objective.block_size, self.device)
        sizes = settings.tokens, settings.anchors, objective.block_size
        self.lanes: dict[int, Iterator[TrainingBatch]] = {
            index: training_batches(examples, *sizes, seed, self.device, Lane(index, self.lane_count), self.step)
            or repeat(idle)
            for index in range(ranks.index, self.lane_count, ranks.count)
        }
        if resumed:
            self.update.restore_moments(resumed.tensors, resumed.step, idle)

    def take_step(self) -> dict[str, Tensor]:
        """Figures on the device, valid until the next step. Their sum over the ranks is the step's."""
        self.step += 1
        self.update.rate.fill_(learning_rate(self.step, self.settings))
        if self.step > self.settings.sample_after * self.settings.steps:
            self.objective.softmax.sample(self.step)
        else:
            self.objective.softmax.keep_to_seen()
        batches = {lane: next(batches) for lane, batches in self.lanes.items()}
        self.tokens += sum(batch.tokens for batch in batches.values())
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
        if self.settings.feature_dropout:
            on_gpu = self.device.type == "cuda"
            generator = torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
            generator.manual_seed(int(np.random.SeedSequence([self.seed, self.step, lane]).generate_state(1)[0]))

    def drafter(self, full_head: bool) -> Checkpoint | None:
        """On the main rank. All ranks must call it."""
        with self.update.whole_weights():
            if not self.ranks.is_main:
                return None
            checkpoint = self.objective.checkpoint(self.objective.head.dtype)
        return checkpoint.with_full_head() if full_head else checkpoint


@torch.no_grad()
def restore_weights(objective: Objective, state: TrainingState) -> None:
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad:
            stored = state.tensors.get(f"weight/{name}")
            fits = stored is not None and stored.shape == parameter.shape
            require(fits, f"The checkpoint of step {state.step} does not fit {name}: delete its folder to start anew.")
            parameter.copy_(state.tensors[f"weight/{name}"])


def new_objective(
    target: Target,
    examples: Examples,
    drafter: DrafterSettings,
    settings: TrainSettings,
    start: Checkpoint | None = None,
    ranks: Ranks = Ranks(),  # noqa: B008 - it is frozen
) -> Objective:
    """For a new drafter, or one that goes on from the weights of `start`."""
    method = new_method(drafter, target.config, start)
    own = torch.from_numpy(np.stack([examples.in_responses, examples.anywhere])).int()
    in_responses, anywhere = ranks.sum(own).bool().numpy()
    if start is not None and start.vocabulary is not None:
        in_responses[start.vocabulary] = True
    feature_shape = len(method.feature_layers), target.config.shape.hidden
    setup = TrainingSetup(
        target,
        settings,
        layers_read=settings.layers_to_read(method.feature_layers, target.config.layers),
        channel_scales=channel_scales(examples, feature_shape, target.device, ranks),
        vocabulary=None if settings.vocabulary == "full" else seen_tokens(in_responses),
        unused_token=len(anywhere) - 1 - int(anywhere[::-1].argmin()),
    )
    return method.objective(setup)
