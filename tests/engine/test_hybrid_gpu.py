"""A hybrid target in BF16: graph replay against the eager step and the CPU's references in float32.

Tokens are drawn at so high a temperature that the seed alone picks them. Rounding then cannot send two runs down
different paths, the script's forced acceptance holds, and what is compared is the target's state at every token.
"""

import pytest
import torch
from tiny import BranchingDrafter, ScriptedDrafter
from tiny_hybrid import FULL, LINEAR, chat, noise, save_hybrid

from specdec import Engine, SamplingParams
from specdec.engine.recorder import FeatureRecorder
from specdec.ops.tree import Growth

pytestmark = pytest.mark.gpu

SIZES = {"max_batch": 4, "max_len": 256, "page_size": 32, "prefill_tokens": 80}
PROMPTS = [[7], chat("Two:", noise(17, 61), noise(200, 90), "images"), list(range(100))]  # three rows are padded
PARAMS = [SamplingParams(90 + 20 * i, temperature=1e5, seed=i, ignore_eos=True) for i in range(3)]
# The worst token's relative error. The references in BF16 reach 0.035; a state that lacks one token gave 1.1.
TOLERANCE = 0.1


class Probe(ScriptedDrafter):
    feature_layers = (2,)

    def attach(self, target, layout):
        super().attach(target, layout)
        self.recorder = FeatureRecorder(self.feature_layers)
        self.recorder.attach(target, layout)
        self.observe = self.recorder.observe


def decode(engine, recorder, rows):
    outputs = engine.generate([PROMPTS[row] for row in rows], [PARAMS[row] for row in rows])
    return [(output, recorder.read(output).float().cpu()) for output in outputs]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 128, "layer_types": [LINEAR, FULL, LINEAR]}
    return save_hybrid(tmp_path_factory.mktemp("hybrid"), images=True, dtype=torch.bfloat16, **sizes)


@pytest.fixture(scope="module")
def expected(folder):
    recorder = FeatureRecorder(Probe.feature_layers)
    return decode(Engine.from_pretrained(folder, recorder, "cpu", "float32", **SIZES), recorder, range(3))


@pytest.mark.parametrize(
    ("backend", "cache", "block_size"),
    [("triton", "replay", 16), ("cuda", "replay", 16), ("cuda", "replay", 1), ("triton", "snapshots", 16)],
)
def test_replay_equals_eager_equals_the_references(folder, expected, backend, cache, block_size):
    alone = []
    for graphs, pads_prompts in ((False, False), (True, False), (True, True)):
        probe = Probe([output for output, _ in expected], [15, 0, 3, 15, 15, 8], block_size)
        settings = SIZES | {"backend": backend, "recurrent_cache": cache, "graphs": graphs}
        engine = Engine.from_pretrained(folder, probe, "cuda", "bfloat16", **settings)
        assert engine.uses_graphs == graphs == (engine._prefill_graphs is not None)
        if not pads_prompts:
            engine._prefill_graphs = None
        for rows in ([0, 1, 2], [2, 0], [1]):  # later rounds take over the slots of earlier ones
            for row, (output, features) in zip(rows, decode(engine, probe.recorder, rows)):
                answer, wanted = expected[row]
                assert output.token_ids == answer.token_ids
                assert max(output.step_lengths) == block_size
                assert ((features - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < TOLERANCE
        alone.append(features)
    assert torch.equal(*alone[:2]), "with no padding, a graph runs the very kernels that the eager step does"


class BranchingProbe(BranchingDrafter, Probe):
    pass


def test_the_cuda_kernel_replays_trees(folder, expected):
    probe = BranchingProbe([output for output, _ in expected], 16)
    engine = Engine.from_pretrained(folder, probe, "cuda", "bfloat16", backend="cuda", draft="tree", **SIZES)
    engine._runner.growth = Growth(temperature=3e5)  # or the noise alone would make every tree a chain
    for (output, features), (answer, wanted) in zip(decode(engine, probe.recorder, range(3)), expected):
        assert output.token_ids == answer.token_ids
        assert max(output.step_lengths) > 3 and min(output.step_lengths[:-1]) < 12
        assert ((features - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < TOLERANCE
