from dataclasses import fields, replace

import pytest
import torch
from tiny import save_drafter, save_target
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from specdec import Engine, SamplingParams
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.drafter import DFlashDrafter
from specdec.engine.drafts import CHAIN, NO_DRAFT, tree_of
from specdec.ops.table import Ops, load_ops
from specdec.sampling.sampler import Mode

PROMPTS = [list(range(14)), [9]]
PARAMS = [SamplingParams(max_tokens=3), SamplingParams(6, temperature=3, top_p=0.95, frequency_penalty=0.3, seed=2)]


def test_the_kernels_decode_as_the_references_do(tmp_path, device, interpreter_loop_bounds):
    target = save_target(tmp_path / "target", "qwen3", num_hidden_layers=1)
    drafter = save_drafter(tmp_path / "drafter", target, "dflash2", num_hidden_layers=1, selector_top_k=16)
    engines = [
        Engine.from_pretrained(target, drafter, device, "float32", max_len=24, page_size=16, backend=backend)
        for backend in ("triton", "reference")
    ]
    ours, theirs = (
        [(o.token_ids, o.step_lengths, o.refused_ids) for o in e.generate(PROMPTS, PARAMS)] for e in engines
    )
    assert ours == theirs


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_each_dtype_decodes(folder, drafter_folder, dtype):
    engine = Engine.from_pretrained(folder, drafter_folder, "cpu", dtype)
    assert engine.target.dtype == engine._runner.drafter.cache.keys[0].dtype == getattr(torch, dtype)
    answers = Engine.from_pretrained(folder, None, "cpu", "float32").generate(PROMPTS, PARAMS)
    assert [output.token_ids for output in engine.generate(PROMPTS, PARAMS)] == [answer.token_ids for answer in answers]


class HostReads(TorchDispatchMode):
    """Collects the calls that a CUDA graph cannot hold: those that read a tensor, or make one of the host's data."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        masked = "index" in func.__name__ and any(
            isinstance(x, torch.Tensor) and x.dtype == torch.bool for arg in args if isinstance(arg, list) for x in arg
        )
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if masked or (reads and func != torch.ops.aten.index.Tensor) or "lift_fresh" in func.__name__:
            self.found.append(func)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
@pytest.mark.parametrize("draft", [CHAIN, NO_DRAFT, tree_of(16)])
def test_between_its_ops_a_step_never_reads_the_device(tmp_path, folder, kind, draft, monkeypatch):
    def unwatched(op):
        def call(*args):
            with _disable_current_modes():
                return op(*args)

        return call

    ops = Ops("reference", *(unwatched(getattr(load_ops("reference"), field.name)) for field in fields(Ops)[1:]))
    monkeypatch.setattr("specdec.targets.target.choose_ops", lambda *_: ops)
    checkpoint = replace(DFlashCheckpoint.read(save_drafter(tmp_path, folder, kind)), vocabulary=list(range(30)))
    runner = Engine.from_pretrained(folder, DFlashDrafter(checkpoint), "cpu", draft="auto")._runner
    slots = torch.full((2,), runner.state.padding_slot)
    with HostReads() as reads:
        result = runner.step(slots, Mode(penalize=True, truncate=True, logprobs=True), draft).result
        runner.backlog.feed_drafter(slots)
        assert reads.found == []
        assert int(result[:, 0].max()) == 0
        assert reads.found
