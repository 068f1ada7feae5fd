"""Two real ranks on the CPU, started from the launch files that ship."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from signal import SIGTERM

import pytest
import torch
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from runs import curve, rows, signalled, weights

from specdec.keys import programs_root

LAUNCH_FILES = programs_root() / "train"


def launch(kind, commands):
    """What each rank saw of each command, and the output."""
    Path("plan.json").write_text(json.dumps(commands))
    Path("train/deepspeed").mkdir(parents=True)
    for path in LAUNCH_FILES.glob("deepspeed/*.json"):
        config = json.loads(path.read_text())
        if path.stem == "zero3":  # or weights this small would never be sharded
            config["zero_optimization"] |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        config["zero_optimization"]["reduce_bucket_size"] = 10_000
        Path("train/deepspeed", path.name).write_text(json.dumps(config))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        LAUNCH_FILES / f"accelerate/{kind}.yaml",
    ]
    command += ["--num_processes", "2", "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    env = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]), "OMP_NUM_THREADS": "1"}
    env |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "200"}
    program = [Path(__file__).with_name("launched.py"), "plan.json"]
    result = subprocess.run([*command, *program], env=os.environ | env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return [json.loads(Path(f"seen{rank}.json").read_text()) for rank in range(2)], result.stderr


COMMON = ["train.feature_dropout=0.2", "train.clip=0.5", "train.validate_every=4", "train.validation_prompts=2"]
COMMON += ["train.feature_loss=2", "train.even_anchors=true"]
LONE = ["data.max_train=1", "train.steps=2", "drafter.selector=false"]  # one rank has no anchors
KEYS = {
    "ddp": ["train.optimizer=muon", "drafter.convolution=false"],
    "zero2": ["train.features=disk", "train.codebooks=free"],
    "zero3": ["train.features=online", "train.activation_checkpointing=true", "drafter.convolution=false"],
}
WRAPPERS = {"ddp": ["DistributedDataParallel", None], "zero2": ["DeepSpeedEngine", 2], "zero3": ["DeepSpeedEngine", 3]}


# Most of the time goes into starting the processes, so the two stages share theirs.
@pytest.mark.parametrize("kinds", [["ddp"], ["zero2", "zero3"]], ids="+".join)
def test_two_ranks_match_one_process_and_resume_exactly(specdec, keys, kinds):
    commands = []
    for kind in kinds:
        two = [*COMMON, *KEYS[kind], "train.accumulation=2"]
        commands += [
            (kind, ["run" if kind == "ddp" else "train", *keys(*two, f"out={kind}")], None),
            (kind, ["train", *keys(*two, f"out={kind}-stopped")], 3),
            (kind, ["train", *keys(*two, f"out={kind}-stopped")], None),
        ]
    last = kinds[-1]
    with signalled(3, SIGTERM):  # one process begins a run that two finish
        specdec("train", *COMMON, *KEYS[last], "train.accumulation=4", "out=handed")
    commands += [(last, ["train", *keys(*two, "out=handed")], None), (last, ["train", *keys(*LONE, "out=lone")], None)]
    seen, output = launch(kinds[0], commands)

    angles = 30_000 / 10_000 ** (torch.arange(0, 16, 2, dtype=torch.float64) / 16)
    for rank in seen:
        assert [each["status"] for each in rank] == [0, 128 + SIGTERM, 0] * len(kinds) + [0, 0], output
        for kind, first in zip(kinds, rank[::3]):
            assert (first["world"], first["wrapper"], first["sharded"]) == ([2, 2], WRAPPERS[kind], kind == "zero3")
            assert first["rotation"] == pytest.approx([*angles.cos().tolist(), *angles.sin().tolist()], abs=2e-3)
    assert output.count("Saved the drafter") == 2 * len(kinds) + 2
    assert output.count("Going on from step 3") == len(kinds) + 1
    if "ddp" in kinds:
        assert json.loads(Path("ddp/eval.json").read_text())["identical"] == 3

    for kind in kinds:
        torch.testing.assert_close(weights(f"{kind}-stopped"), weights(kind), atol=0, rtol=0)
        specdec("train", *COMMON, *KEYS[kind], "train.accumulation=4", f"out={kind}-one")
        answers = [sorted(rows(f"{out}/responses.jsonl"), key=lambda row: row["id"]) for out in (kind, f"{kind}-one")]
        assert answers[0] == answers[1] and not list(Path(kind).glob("*.rank*"))
    specdec("train", *LONE, "out=lone-one")
    for ours, reference in [*((out, f"{out}-one") for out in (*kinds, "lone")), ("handed", f"{last}-one")]:
        for name in ("loss", "gradient_norm"):
            assert curve(ours, name) == pytest.approx(curve(reference, name), rel=1e-4)
        torch.testing.assert_close(weights(ours), weights(reference), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("config", "key", "expected"),
    [
        ({}, "train.optimizer=muon", "Muon needs whole matrices"),
        ({"gradient_accumulation_steps": 4}, "train.accumulation=2", "gradient_accumulation_steps 4, and train.acc"),
        ({"gradient_clipping": 2.0}, "train.clip=1", "gradient_clipping 2.0"),
        ({"bf16": {"enabled": True}}, "seed=0", "enables bf16"),
        ({"scheduler": {"type": "WarmupLR"}}, "seed=0", "its own scheduler"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}, "seed=0", "offload_param"),
    ],
)
def test_what_zero_cannot_do_is_refused_before_any_work(specdec, monkeypatch, config, key, expected):
    Path("zero.json").write_text(json.dumps(json.loads((LAUNCH_FILES / "deepspeed/zero2.json").read_text()) | config))
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", "zero.json")
    status, stderr = specdec("train", key)
    assert status == 2 and expected in stderr and not Path("out/responses.jsonl").exists()


@pytest.mark.parametrize("kind", ["ddp", "zero2", "zero3"])
def test_the_files_for_several_nodes_differ_only_in_the_nodes(kind):
    paths = [LAUNCH_FILES / f"accelerate/{kind}{suffix}.yaml" for suffix in ("", "-nodes")]
    one, several = (yaml.safe_load(path.read_text()) for path in paths)
    assert {key for key in one if one[key] != several[key]} == {"num_machines", "num_processes"}
    assert load_config_from_file(str(paths[1])).num_machines == 2
    if kind != "ddp":
        config = json.loads((programs_root() / one["deepspeed_config"]["deepspeed_config_file"]).read_text())
        assert f"zero{config['zero_optimization']['stage']}" == kind
