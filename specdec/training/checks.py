"""Mistakes in a method that would spoil a training unseen, or show only after it."""

import logging
from collections.abc import Sequence

import torch

from specdec.drafters.methods import is_users, needs_its_code
from specdec.drafters.trained import TrainedDrafter
from specdec.errors import require
from specdec.training.objective import Objective

log = logging.getLogger(__name__)

OUR_FIGURES = ("step", "seconds", "learning_rate", "gradient_norm", "tokens_per_second")


def check_model(objective: Objective) -> None:
    """Before the first step."""
    method, name = objective.method, type(objective.method).__name__
    trained = {key: weight for key, weight in objective.drafter.named_parameters() if weight.requires_grad}
    targets = {weight.untyped_storage().data_ptr() for weight in objective.setup.target.decoder.parameters()}
    for key, weight in trained.items():
        fix = "make it in `model`, and fill it with copy_ in `initialize`"
        require(weight.untyped_storage().data_ptr() not in targets, f"{name}'s {key} is the target's own: {fix}.")
        require(weight.element_size() >= 4, f"{name}'s {key} is {weight.dtype}, in which it would hardly move: {fix}.")
    for key, tensor in objective.drafter.state_dict().items():  # a checkpoint would take it for a divergence
        require(tensor.isfinite().all(), f"{name}'s {key} is not finite: give a mask's buffer persistent=False.")

    if method.start is not None and is_users(method.initialize):
        stored = method.start.tensors
        kept = (torch.equal(trained[key], stored[key].to(trained[key])) for key in trained.keys() & stored.keys())
        if not any(kept):
            log.warning("%s starts from none of drafter.path's weights: call super().initialize(model) last.", name)

    if needs_its_code(method):
        checkpoint = objective.checkpoint(objective.dtype)
        checkpoint.name = f"What {name} has after `initialize`"
        if isinstance(checkpoint.new_drafter(), TrainedDrafter):
            checkpoint.new_model(objective.device, objective.dtype)


def check_figures(names: Sequence[str], earlier: Sequence[str], method: object) -> None:
    """Steps and ranks add up their figures by place."""
    name = type(method).__name__
    for figure in OUR_FIGURES:
        require(figure not in names, f"{name}.loss gives a figure named {figure}, as specdec does: rename it.")
    require(names == earlier, f"{name}.loss gave {earlier} and then {names}: give the same figures at every step.")
