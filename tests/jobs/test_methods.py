"""Users' own trainable methods and losses, as docs/new-method.md writes them."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from signal import SIGKILL, SIGTERM

import pytest
import torch
from runs import after_step, curve, rows, signalled, weights

from specdec import Engine, SamplingParams, SpecdecError
from specdec.drafters.code import code_fingerprint, find_code

CHECKOUT = Path(__file__).parents[2]
PAGE = (CHECKOUT / "docs/new-method.md").read_text()
FILES = dict(re.findall(r"`(\w+\.py)`:\n\n```python\n(.*?)```", PAGE, re.DOTALL))
MEDUSA = ["drafter.code=medusa.py:Medusa", "drafter.block_size=4", "+drafter.options.width=64"]
SMALL_DFLASH = ["drafter.layers=1", "drafter.selector_rank=8"]

VARIANTS = '''
from dataclasses import dataclass, field

import torch
from torch import nn

from medusa import Heads, Medusa
from specdec import Checkpoint, DFlash2Method, DFlashDrafter, DFlashModel, Method, Proposal


class Noisy(Medusa):
    """It has dropout, a running mean, a table, and a frozen teacher that follows the table."""

    def model(self):
        model = super().model()
        model.trunk = nn.Sequential(model.trunk, nn.BatchNorm1d(self.width), nn.Dropout(0.3))
        model.table = nn.Embedding(self.target.vocab_size, 4)
        model.teacher = nn.Parameter(torch.zeros(4), requires_grad=False)
        model.register_buffer("turn", torch.tensor([1j]), persistent=False)
        return model

    def loss(self, model, batch):
        model.teacher.lerp_(model.table.weight.detach()[0], 0.5)
        loss = super().loss(model, batch)["loss"] + (model.table(batch.labels) - model.teacher).square().mean()
        return {"loss": loss, "mean_of_nothing": torch.zeros(0).mean()}


class Odd(DFlash2Method):
    """Its head has buffers, tied weights, and a name that our fused projections have too."""

    class Model(DFlashModel):
        def __init__(self, config):
            super().__init__(config)
            names = ("qkv_proj", "in_proj")
            self.head = nn.ModuleDict({name: nn.Linear(32, 32) for name in names} | {"norm": nn.BatchNorm1d(32)})
            self.head.in_proj.weight = self.head.qkv_proj.weight
            self.register_buffer("chosen", torch.arange(32) % 2 == 0)

        def forward(self, *inputs):
            states = super().forward(*inputs)
            extra = self.head.in_proj(self.head.norm(self.head.qkv_proj(states.flatten(0, 1))))
            return states + extra.view_as(states) * self.chosen

    def model(self):
        return self.Model(self.config)


@dataclass
class Shape:
    rank: int = 1
    depth: int = 1


@dataclass
class Typed(Medusa):
    shape: Shape = field(default_factory=lambda: Shape(depth=2))
    sizes: tuple[int, ...] = ()
    gains: dict = field(default_factory=lambda: {"a": 0, "b": 0, "c": 0})
    norm: bool | None = None

    def drafter(self, checkpoint):
        print(self.shape, self.sizes, self.gains, self.norm)
        return super().drafter(checkpoint)


class Initialized(Medusa):
    def initialize(self, model):
        nn.init.ones_(model.heads.weight)


@dataclass
class Spoilt(Medusa):
    how: str = ""

    def initialize(self, model):
        if self.how == "shared":
            model.norm.weight.data = self.setup.embedding[0]
        elif self.how == "rounded":
            model.norm.bfloat16()
        elif self.how == "late":
            model.register_buffer("late", torch.zeros(1))
        elif self.how == "mask":
            model.register_buffer("mask", torch.tensor(-torch.inf))

    def loss(self, model, batch):
        figures, self.how = super().loss(model, batch), self.how + "s"
        return figures | {self.how: figures["loss"]}


class EarlySetup(Medusa):
    def model(self):
        return nn.Embedding.from_pretrained(self.setup.embedding)


class OwnInit(Medusa):
    def __init__(self, width=8):
        self.width = width


class NoField(Medusa):
    depth: int = 2


class Renamed(Checkpoint):
    def save(self, folder):
        super().save(folder)
        (folder / "mine.txt").write_text("mine")

    @classmethod
    def read(cls, folder):
        print("Read by Renamed")
        return super().read(folder)


class OwnFiles(Medusa):
    checkpoint_class = Renamed


class Halved(DFlash2Method):
    def loss(self, model, batch):
        return super().loss(model, batch)["loss"] / 2


class OneDraft(DFlash2Method):
    class Short(DFlashDrafter):
        def propose(self, request):
            return Proposal(super().propose(request).tokens[:, :1])

    def drafter(self, checkpoint):
        return self.Short(checkpoint)


class Unfinished(Method):
    def model(self):
        return nn.Linear(1, 1)


class Unused(Medusa):
    def model(self):
        model = super().model()
        model.spare = nn.Linear(2, 2)
        return model


class NoScalar(Medusa):
    def loss(self, model, batch):
        return {"loss": model.trunk.weight}


class Distilled(Medusa):
    def loss(self, model, batch):
        return self.target_states(batch).sum()

    feature_layers = (0,)


class Detached(Medusa):
    def loss(self, model, batch):
        return super().loss(model, batch)["loss"].detach()


class Transposed(Medusa):
    def block_loss(self, states, batch):
        return super().block_loss(states.transpose(0, 1), batch)


class Flat(Medusa):
    def block_loss(self, states, batch):
        return super().block_loss(states.flatten(0, 1), batch)


class Frozen(Medusa):
    def model(self):
        return super().model().requires_grad_(False)


class NoModel(Medusa):
    def model(self):
        pass


class NoDrafter(Medusa):
    def drafter(self, checkpoint):
        pass


class BareTokens(Medusa):
    def drafter(self, checkpoint):
        drafter = super().drafter(checkpoint)
        drafter.propose = lambda request: request.anchors[:, None]
        return drafter


class NoProperty(Medusa):
    def feature_layers(self):
        return [0]


def negative_root(log_q, log_p, labels):
    return log_q.sum(-1).sqrt()


class TooDeep(Medusa):
    feature_layers = (99,)


def total(log_q, log_p, labels):
    return log_q.sum()


def plain_kl(log_q, log_p, labels):
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def plain_cross_entropy(log_q, log_p, labels):
    return -log_q.gather(1, labels[:, None])[:, 0]
'''


@pytest.fixture
def command(command, monkeypatch):
    for name, text in (FILES | {"variants.py": VARIANTS}).items():
        Path(name).write_text(text)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield command
    sys.modules.pop("medusa", None)


def result(folder):
    return json.loads(Path(folder, "eval.json").read_text())


def test_the_pages_commands_run(command, small_target):
    assert len(FILES["medusa.py"].splitlines()) <= 80
    for line in re.findall(r"^specdec (.*)", PAGE, re.MULTILINE):
        status, _, stderr = command(*shlex.split(line), *SMALL_DFLASH, "train.steps=10")
        assert status == 0, stderr
    assert all(result(f"runs/{name}")["identical"] == 2 for name in ("medusa", "own-loss", "refined"))
    assert weights("runs/refined")["head.weight"].any() and "head.weight" not in weights("runs/own-loss")

    with pytest.raises(SpecdecError, match=r"trained with medusa\.py:Medusa"):
        Engine.from_pretrained(small_target, "runs/medusa", "cpu")
    engine = Engine.from_pretrained(small_target, "runs/medusa", "cpu", method=find_code("medusa.py:Medusa"))
    (drafted,), (plain,) = (
        each.generate(["Hi"], SamplingParams(max_tokens=20))
        for each in (engine, Engine.from_pretrained(small_target, device="cpu"))
    )
    assert drafted.token_ids == plain.token_ids and drafted.step_lengths


def test_a_wheel_trains_the_pages_method_through_a_kill_and_on_two_ranks(command, small_target):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=CHECKOUT, check=True
    )
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
    # Two ranks take two batches a step. So does one process that accumulates, and it can hand its run over.
    keys = [f"target.path={small_target}", "device=cpu", "data.path=prompts.txt", "data.held_out=2", "out=out", *MEDUSA]
    keys += ["sampling.max_tokens=32", "train.steps=150", "train.learning_rate=1e-2", "train.dtype=float32"]
    keys += ["evaluate.timed_prompts=1", "wandb.mode=disabled", "train.features=online"]
    env = {"PYTHONPATH": str(Path("site").resolve()), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    env = os.environ | env | {"CUDA_VISIBLE_DEVICES": "", "COLUMNS": "200"}
    Path("medusa.py").write_text(FILES["medusa.py"] + "import specdec\nassert '/site/specdec/' in specdec.__file__\n")

    alone = [sys.executable, "-m", "specdec", "run", *keys, "train.accumulation=2", "train.checkpoint_seconds=0"]
    with subprocess.Popen(alone, env=env) as first:
        while first.poll() is None and not list(Path("out/checkpoints").glob("step-*.safetensors")):
            time.sleep(0.005)
        first.kill()
    assert first.returncode == -SIGKILL and not Path("out/drafter").exists()

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "2", "--config_file"]
    launch += ["site/specdec/_bundled/train/accelerate/ddp.yaml", "--main_process_ip", "127.0.0.1"]
    launch += ["--main_process_port", port, "-m", "specdec", "run", *keys]
    second = subprocess.run(launch, env=env, capture_output=True, text=True, timeout=600)
    assert second.returncode == 0, second.stderr
    assert re.search(r"Going on from step [1-9]", second.stderr)
    assert result("out")["identical"] == 2 and result("out")["acceptance_length"] > 1.2


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_dropout_buffers_and_tables_resume_exactly(command, optimizer):
    keys = ["drafter.code=variants.py:Noisy", *MEDUSA[1:], "train.steps=6", f"train.optimizer={optimizer}"]
    assert command("train", *keys, "out=whole")[0] == 0
    with signalled(3, SIGTERM), pytest.raises(SystemExit):
        command("train", *keys)
    assert command("train", *keys)[0] == 0
    assert weights()["trunk.1.num_batches_tracked"] == 6
    torch.testing.assert_close(weights(), weights("whole"), rtol=0, atol=0)
    assert "mean_of_nothing" not in rows("out/metrics.jsonl")[-1]


@pytest.mark.parametrize("name", ["Odd", "Noisy"])
def test_decoding_gets_the_model_as_it_was_trained(command, small_target, name):
    assert command("train", f"drafter.code=variants.py:{name}", *SMALL_DFLASH)[0] == 0
    engine = Engine.from_pretrained(small_target, "out", "cpu", method=find_code(f"variants.py:{name}"))
    model, stored = engine._runner.given_drafter.model, weights()
    own = {key: tensor for key, tensor in model.state_dict().items() if not key.startswith("layers.")}
    torch.testing.assert_close(own, {key: stored[key] for key in own}, rtol=0, atol=0)
    assert model.turn == 1j if name == "Noisy" else model.head.norm.num_batches_tracked == 2


def test_options_get_their_types_and_keep_what_is_not_set(command):
    code, options = "drafter.code=variants.py:Typed", ["shape.rank=3", "sizes=[4,5]", "gains.a=1", "norm=no", "width=8"]
    assert command("train", code, *(f"drafter.options.{option}" for option in options))[0] == 0
    printed = command("generate", code, "drafter.path=out", "prompt=Hi", "drafter.options.gains.b=2")[1]
    assert "Shape(rank=3, depth=2) (4, 5) {'a': 1, 'b': 2, 'c': 0} False" in printed


def test_a_start_that_is_not_loaded_is_warned_of(command):
    keys = ["drafter.code=variants.py:Initialized", *MEDUSA[1:]]
    assert "none of" not in command("train", *keys)[2]
    assert "none of drafter.path's weights" in command("train", *keys, "drafter.path=out", "out=on")[2]
    assert "none of" not in command("train", "drafter.code=variants.py:Typed", "drafter.path=out", "out=loaded")[2]


def test_a_script_that_is_named_as_code_starts_no_run(command):
    Path("script.py").write_text("import specdec\nspecdec.train({'out': 'inner'})")
    assert "__main__" in command("train", "drafter.code=script.py:Mine")[2] and not Path("inner").exists()


@pytest.mark.parametrize(
    ("keys", "edited"),
    [
        (MEDUSA, "medusa.py"),
        (["drafter.code=variants.py:OwnFiles"], "medusa.py"),  # which it imports
        (["train.loss=changes.py:half_and_half", *SMALL_DFLASH], "changes.py"),
    ],
)
def test_an_edit_is_never_trained_already(command, keys, edited):
    assert command("train", *keys)[0] == 0
    assert "trained already" in command("train", *keys)[2]
    Path(edited).write_text(FILES[edited].replace("F.silu", "F.gelu").replace("/ 2", "/ 3"))
    if "medusa" in sys.modules:
        assert "start Python again" in command("train", *keys, "overwrite=true")[2]
        del sys.modules["medusa"]
    status, _, stderr = command("train", *keys)
    assert status == 2 and "code_fingerprint" in stderr
    assert command("train", *keys, "overwrite=true")[0] == 0


def test_an_option_that_comes_or_goes_is_never_trained_already(command):
    for out, first, second in (("comes", MEDUSA[:2], MEDUSA), ("goes", MEDUSA, MEDUSA[:2])):
        assert command("train", *first, f"out={out}")[0] == 0
        status, _, stderr = command("train", *second, f"out={out}")
        assert status == 2 and '{"width": 64}' in stderr


@pytest.mark.parametrize(
    ("source", "edited"),
    [
        ("from sizes import WIDTH", "sizes.py"),
        ("def later():\n    import sizes", "sizes.py"),
        ("def later():\n    from kit import outer", "kit/inner.py"),
        ("def later():\n    import kit.outer as outer", "kit/__init__.py"),
    ],
)
def test_the_fingerprint_follows_imports_that_leave_no_trace(command, source, edited):
    Path("mine/kit").mkdir(parents=True)
    files = {"main.py": source, "sizes.py": "WIDTH = 1", "unused.py": "", "kit/outer.py": "from .inner import *"}
    for name, text in (files | {"kit/__init__.py": "", "kit/inner.py": ""}).items():
        Path("mine", name).write_text(text)

    def after_editing(name):
        Path("mine", name).write_text("WIDTH = 22")
        try:
            return code_fingerprint("mine/main.py:later", "train.loss")
        finally:
            sys.modules.pop("sizes", None)

    assert after_editing("other.py") == after_editing("unused.py") != after_editing(edited)


def test_a_copy_of_a_folder_never_runs_on_the_first_ones_files(command):
    Path("copy").mkdir()
    for name in ("medusa.py", "variants.py"):
        Path("copy", name).write_text(Path(name).read_text())
    find_code("variants.py:Noisy")
    with pytest.raises(SpecdecError, match=r"imports medusa.*rename one"):
        find_code("copy/variants.py:Noisy")


def test_an_edit_does_not_reach_a_running_command(command):
    with after_step(1, lambda _: [Path(name).write_text("raise ValueError") for name in FILES]):
        assert command("run", *MEDUSA, "train.loss=changes.py:half_and_half")[0] == 0


@pytest.mark.parametrize("loss", ["kl", "cross_entropy"])
def test_a_users_function_trains_as_the_same_loss_of_ours(command, loss):
    keys = [*SMALL_DFLASH, "train.steps=4", "train.log_every=1", "drafter.target_layer_ids=[0,2]"]
    assert command("train", *keys, f"train.loss={loss}", "out=ours")[0] == 0
    assert command("train", *keys, f"train.loss=variants.py:plain_{loss}")[0] == 0
    assert curve() == pytest.approx(curve("ours"), rel=1e-4)
    assert curve(name="gradient_norm") == pytest.approx(curve("ours", "gradient_norm"), rel=1e-3)


def test_a_subclass_that_only_trains_differently_makes_an_ordinary_drafter(command):
    assert command("train", "drafter.code=variants.py:Halved", *SMALL_DFLASH, "train.steps=20")[0] == 0
    assert command("evaluate")[0] == 0 and command("export")[0] == 0
    assert command("evaluate", "drafter.code=variants.py:OneDraft")[0] == 0
    assert max(max(row["step_lengths"]) for row in result("out")["outputs"]) <= 2


def test_a_method_keeps_files_of_its_own_and_trains_on_from_them(command):
    keys = ["drafter=custom", "drafter.code=variants.py:OwnFiles", "+drafter.options.width=32"]
    assert (
        command("train", *keys, "drafter.block_size=3", "train.validate_every=2", "train.validation_prompts=1")[0] == 0
    )
    assert Path("out/drafter/mine.txt").exists()
    status, printed, _ = command("run", *keys[:2], "drafter.path=out", "out=on", "train.learning_rate=1e-9")
    assert status == 0 and "Read by Renamed" in printed
    torch.testing.assert_close(weights("on"), weights())
    assert "keeps its block_size of 3" in command("evaluate", *keys, "drafter.path=out", "drafter.block_size=2")[2]
    assert "name that class" in command("evaluate")[2]
    assert "does not fit the model" in command("evaluate", *keys[:2], "+drafter.options.width=16")[2]
    assert "another method" in command("evaluate", "drafter.code=changes.py:Refined")[2]
    assert "other engines do not have" in command("export", *keys)[2].splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("drafter.code=variants.py:Unfinished", "lacks these methods: drafter, loss"),
        ("drafter.code=variants.py:Heads", "no specdec.Method"),
        ("drafter.code=medusa.py:Medusa +drafter.options.depth=2", "'depth'"),
        ("drafter.code=medusa.py:Medusa drafter.block_size=1", "2 or more"),
        ("drafter.code=medusa.py:Medusa train.activation_checkpointing=true", "names no parts"),
        ("+drafter.options.width=2", "'width'"),
        ("drafter.code=variants.py:TooDeep", "has 0 to 2"),
        ("drafter.code=variants.py:Unused", "does not depend on drafter.spare.weight"),
        ("drafter.code=variants.py:NoScalar", "scalar"),
        ("drafter.code=variants.py:Distilled", "needs_target_states"),
        ("drafter.code=medusa.py:Medusa +drafter.options.widht=2", "it takes width."),
        ("drafter.code=medusa.py:Medusa +drafter.options.width=wide", "give an integer"),
        ("drafter.code=variants.py:Detached", "has no gradient"),
        ("drafter.code=variants.py:Transposed", "give [anchors, drafts, hidden size]"),
        ("drafter.code=variants.py:Flat", "give [anchors, drafts, hidden size]"),
        ("drafter.code=variants.py:Frozen", "nothing to train"),
        ("drafter.code=variants.py:NoModel", "must return an nn.Module"),
        ("drafter.code=variants.py:NoDrafter", "must return a new specdec.Drafter"),
        ("drafter.code=variants.py:BareTokens", "give a Proposal"),
        ("drafter.code=variants.py:NoProperty", "@property"),
        ("drafter.code=medusa.py:Medusa train.loss=variants.py:negative_root", "NaN in your code"),
        ("drafter.code=variants.py:Spoilt drafter.options.how=shared", "norm.weight is the target's own"),
        ("drafter.code=variants.py:Spoilt drafter.options.how=rounded", "hardly move"),
        ("drafter.code=variants.py:Spoilt drafter.options.how=late", "after `initialize` does not fit"),
        ("drafter.code=variants.py:Spoilt drafter.options.how=mask", "persistent=False"),
        ("drafter.code=variants.py:Spoilt drafter.options.how=second", "named seconds"),
        ("drafter.code=variants.py:Spoilt", "the same figures"),
        ("drafter.code=variants.py:EarlySetup", "outside training"),
        ("drafter.code=variants.py:OwnInit", "__init__ of its own"),
        ("drafter.code=variants.py:NoField drafter.options.depth=3", "@dataclass"),
        ("drafter.code=variants.py:Typed drafter.options.shape.rnak=3", "at rnak"),
        ("drafter.code=variants.py:Typed drafter.options.sizes=4,5", "valid tuple"),
        ("drafter.code=variants.py:Absent", "nothing of that name"),
        ("drafter=medusa.py:Medusa", "as drafter.code="),
        ("drafter.width=8", "under drafter.options"),
        ("train.loss=variants.py:absent", "no function"),
        ("train.loss=absent.py:total", "no file"),
        ("train.loss=variants.py:total", "one loss per row"),
    ],
)
def test_a_fault_is_one_line(command, arguments, words):
    status, _, stderr = command("run", *arguments.split())
    assert status == 2 and words in stderr.splitlines()[-1]
