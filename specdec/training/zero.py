"""The update under DeepSpeed's ZeRO. Its state is saved in the same form as any other, and with no pickle."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from torch import Tensor

from specdec.drafters.trainable import TrainingBatch
from specdec.errors import SpecdecError, first_line, require
from specdec.training.objective import Objective
from specdec.training.settings import TrainSettings
from specdec.training.update import Update

MOMENTS = ("exp_avg", "exp_avg_sq")


def zero_config(settings: TrainSettings) -> dict[str, Any]:
    """The launcher's DeepSpeed config, filled in from our keys. Where it disagrees with them, it is refused."""
    require(find_spec("deepspeed"), "DeepSpeed is not installed: pip install deepspeed.")
    require(
        settings.optimizer != "muon",
        "Muon needs whole matrices, and ZeRO cuts them into flat shards: use train.optimizer=adamw, or DDP.",
    )
    try:
        plugin = DeepSpeedPlugin(gradient_accumulation_steps=settings.accumulation, gradient_clipping=settings.clip)
    except ValueError as error:
        raise SpecdecError(f"accelerate refuses the DeepSpeed config ({first_line(error)[:200]}).") from error
    config = plugin.deepspeed_config
    zero = config["zero_optimization"]
    require(zero.get("stage") in (2, 3), f"The DeepSpeed config has ZeRO stage {zero.get('stage')}: give 2 or 3.")
    for key, ours, name in (
        ("gradient_accumulation_steps", settings.accumulation, "accumulation"),
        ("gradient_clipping", settings.clip, "clip"),
    ):
        theirs = config.setdefault(key, ours)
        require(theirs == ours, f'The DeepSpeed config has {key} {theirs}, and train.{name} is {ours}: write "auto".')
    for key in ("optimizer", "scheduler"):
        require(key not in config, f"The DeepSpeed config has its own {key}: remove it, since train.* sets that.")
    for key in ("bf16", "bfloat16", "fp16", "amp", "torch_autocast"):
        enabled = config.get(key, {}).get("enabled") is True
        require(not enabled, f"The DeepSpeed config enables {key}: remove that, since train.dtype sets the precision.")
    for key in ("offload_optimizer", "offload_param"):
        offloads = zero.get(key, {}).get("device", "none") != "none"
        require(not offloads, f"The DeepSpeed config has {key}, which is not supported: remove it.")
    precision = {"bf16": {"enabled": False}, "fp16": {"enabled": False}}
    return config | precision | {"train_micro_batch_size_per_gpu": 1, "train_batch_size": "auto"}


class ZeroUpdate(Update):
    def __init__(self, objective: Objective, settings: TrainSettings) -> None:
        super().__init__(objective, settings)
        # ZeRO 2 looks for the moments once, when only the first group has stepped, so all must exist by then.
        (adamw,) = self.optimizers
        for shard in (shard for group in adamw.param_groups for shard in group["params"]):
            moments = {kind: torch.zeros_like(shard) for kind in MOMENTS}
            adamw.state[shard] = {"step": torch.zeros((), device=self.device), **moments}

    def new_accelerator(self) -> Accelerator:
        import deepspeed
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        # On a CPU, DeepSpeed would otherwise call a C++ compiler for an all-reduce that only its inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # With cpu=True accelerate would drop DeepSpeed. It keeps the device and the ranks that it has joined already.
        accelerator = Accelerator(device_placement=False, mixed_precision="no")
        accelerator.deepspeed_plugin.deepspeed_config.update(zero_config(self.settings))
        unset_hf_deepspeed_config()  # or transformers would shard the next target that it loads
        if parts := self.objective.parts():
            deepspeed.utils.set_z3_leaf_modules(self.objective, list({type(part) for part in parts}))
        return accelerator

    def apply(self) -> Tensor:
        """DeepSpeed has clipped and stepped as part of backward."""
        return torch.as_tensor(self.model.get_global_grad_norm(), device=self.device)

    def whole_weights(self) -> AbstractContextManager:
        from deepspeed import zero

        return zero.GatheredParameters(list(self.objective.parameters()))

    def state(self, wanted: bool) -> dict[str, Tensor]:
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        tensors: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            whole = {kind: safe_get_full_optimizer_state(parameter, kind) for kind in MOMENTS}
            whole["weight"] = safe_get_full_fp32_param(parameter)
            if wanted:
                tensors |= {f"{kind}/{name}": tensor.detach().to("cpu", copy=True) for kind, tensor in whole.items()}
        return tensors

    def restore_moments(self, tensors: Mapping[str, Tensor], step: int, batch: TrainingBatch) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state

        self.rate.zero_()  # so that this step moves nothing
        for _ in range(self.settings.accumulation):
            self(batch)
        for name, parameter in self.parameters.items():
            for kind in MOMENTS:
                safe_set_full_optimizer_state(parameter, tensors[f"{kind}/{name}"].to(self.device), kind)
        for state in self.optimizers[0].state.values():
            state["step"].fill_(step)
