import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from specdec import SpecdecError, cli
from specdec.keys import FreeText, PathText

CHECKOUT = Path(__file__).parents[1]


@dataclass
class Source:
    path: PathText | None


@dataclass
class Train:
    steps: int


@dataclass
class Settings:
    target: Source
    data: Source
    train: Train
    prompt: FreeText | None
    seed: int
    out: PathText
    act: FreeText | None


CONFIG = """
defaults: [program, {target: small}, _self_]
data: {path: null}
train: {steps: 10}
prompt: null
seed: 0
out: runs/default
act: null
"""


@pytest.fixture
def specdec(tmp_path, monkeypatch, capsys):
    """Calls the command with a small job as `run`; gives the status, stderr and the settings that it saw."""
    files = {
        "configs/run.yaml": CONFIG,
        "configs/target/small.yaml": "path: org/small",
        "configs/target/large.yaml": "path: org/large",
        "mine/target/broken.yaml": "path: a\n  b: [",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copy(CHECKOUT / "configs/program.yaml", tmp_path / "configs")
    seen = []

    def job(settings: Settings):
        exec(settings.act or "", {"settings": settings, "SpecdecError": SpecdecError, "OmegaConf": OmegaConf})
        seen.append(asdict(settings) | {"out": os.path.relpath(settings.out)})

    monkeypatch.setattr("specdec.commands.run.main", job)
    monkeypatch.setattr(cli, "programs_root", lambda: tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["specdec", *arguments])
        return cli.main(), capsys.readouterr().err, seen

    return call


@pytest.mark.parametrize("arguments", [[], ["--help"]])
def test_help_lists_the_commands_without_heavy_imports(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "specdec", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert all(f"  {name} " in result.stdout for name in cli.COMMANDS)
    assert "specdec.cli" in imported
    assert not imported & {"torch", "transformers", "hydra"}


def test_version(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["specdec", "--version"])
    assert cli.main() == 0
    assert capsys.readouterr().out.startswith("specdec 0.")


@pytest.mark.parametrize(
    "path", ["my prompts (v2).jsonl", "données/問題.csv", "lr=0.1/a,b", "2024", "it's [new]", "C:\\runs\\"]
)
def test_paths_need_no_quoting(specdec, path):
    status, _, [config] = specdec("run", f"data.path={path}", f"target.path={path}", f"out={path}")
    assert status == 0
    assert config["data"]["path"] == config["target"]["path"] == config["out"] == path


@pytest.mark.parametrize("sweep", [[], ["-m"]])
@pytest.mark.parametrize(
    "text",
    ["What is 1+1, really?", '"Hi" or "hello"', "echo ${HOME} \\${x} ${", "a\nb", "[INST] x=1", "42", 'a\\"b\\'],
)
def test_prompts_need_no_quoting(specdec, text, sweep):
    _, _, [config] = specdec("run", f"prompt={text}", *sweep)
    assert config["prompt"] == text


def test_a_prompt_split_by_the_shell_is_joined(specdec):
    _, _, [config] = specdec("run", "prompt=What", "is", "1+1,", "really?", "seed=3")
    assert (config["prompt"], config["seed"]) == ("What is 1+1, really?", 3)


def test_hydra_quoting_null_home_and_interpolation_work(specdec):
    _, _, [config] = specdec("run", "prompt='a, b'", "target.path=null", "data.path=~/a b", "out=runs/é ${seed}")
    assert config["prompt"] == "a, b"
    assert config["target"]["path"] is None
    assert config["data"]["path"] == str(Path.home() / "a b")
    assert config["out"] == "runs/é 0"


def test_commas_sweep_wherever_the_option_stands(specdec):
    _, _, configs = specdec("run", "data.path=a (1).csv,é.csv", "-m", "seed=1,2")
    runs = [(config["data"]["path"], config["seed"]) for config in configs]
    assert runs == [("a (1).csv", 1), ("a (1).csv", 2), ("é.csv", 1), ("é.csv", 2)]


@pytest.mark.parametrize("sweep", [[], ["-m"]])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["train.step=5"], "unknown key 'train.step'; did you mean 'train.steps'?"),
        (["trian.steps=5"], "did you mean 'train.steps'?"),
        (["steps=5"], "did you mean 'train.steps'?"),
        (["taget=large"], "did you mean 'target'?"),
        (["zzz=1"], "unknown key 'zzz'; --help lists the keys"),
        (["+train.stepz=1"], "unknown key 'train.stepz'; did you mean 'train.steps'?"),
        (["target=huge"], "no target preset 'huge'; choose one of large, small"),
        (["target=org/model"], "target.path="),
        (["train.steps=many"], "bad value for train.steps: Value 'many'"),
        (["seed=(1"], "cannot parse seed=(1"),
        (["seed", "1"], "'seed' is not key=value"),
        (["--seed=1"], "settings are written key=value"),
        (["out="], "'out=' has no value"),
        (["+seed=1"], "remove + prefix"),
        (["seed=${nothing}"], "bad ${...} in seed"),
        (["~train.steps"], "pass train.steps=<value>"),
        (["prompt=???"], "mark for a missing value"),
        (["--resolve"], "--cfg job"),
        (["--config-dir", "absent"], "absent' not found"),
        (["--config-name", "absent"], "no config 'absent'"),
        (["--config-dir", "mine", "target=broken"], "broken.yaml:2: "),
        (['act=\'raise SpecdecError("cause;" + chr(10) + "fix")\''], "specdec: cause; fix"),
    ],
)
def test_a_fault_is_one_line(specdec, arguments, expected, sweep):
    status, stderr, configs = specdec("run", *sweep, *arguments)
    assert (status, configs, stderr.count("\n")) == (2, [], 1)
    assert expected in stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["evalute"], "did you mean 'evaluate'?"),
        (["run", "seed=1,2"], "add -m"),
        (["run", "-m", "out=configs/run.yaml"], "Cannot write configs/run.yaml"),
        (["run", "-m", "--cfg", "job"], "not allowed with"),
    ],
)
def test_a_fault_of_the_whole_line_is_one_line(specdec, arguments, expected):
    status, stderr, _ = specdec(*arguments)
    assert (status, stderr.count("\n")) == (2, 1)
    assert expected in stderr


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_ctrl_c_is_quiet(specdec, sweep):
    assert specdec("run", "act='raise KeyboardInterrupt'", *sweep) == (130, "", [])


@pytest.mark.parametrize(
    ("bug", "error"),
    [
        ("1 / 0", ZeroDivisionError),
        ("OmegaConf.create({}).absent", AttributeError),
        ('open("absent")', FileNotFoundError),
    ],
)
def test_a_bug_keeps_its_traceback(specdec, bug, error):
    with pytest.raises(error):
        specdec("run", f"act='{bug}'")


def test_a_sweep_goes_on_after_a_job_that_fails(specdec):
    status, stderr, configs = specdec("run", "-m", "seed=1,2,3", "act=if settings.seed < 3: raise SpecdecError('low')")
    assert (status, stderr) == (2, "specdec: 2 of 3 jobs failed. The first: low\n")
    assert [config["seed"] for config in configs] == [3]


def test_only_a_job_makes_its_folder(specdec):
    assert specdec("run", "out=a/b")[0] == 0 and not Path("a").exists()


def test_hydras_own_keys_may_place_the_run(specdec):
    specdec("run", "out=a", "hydra.output_subdir=.hydra")
    _, _, configs = specdec("run", "hydra.run.dir=b/${hydra.job.name}")
    assert [config["out"] for config in configs] == ["a", "b/run"] and Path("a/.hydra/config.yaml").exists()


def test_a_word_may_be_an_options_value_too(specdec):
    _, _, [config] = specdec("run", "prompt=all", "mine", "--config-dir", "mine")
    assert config["prompt"] == "all mine"


def test_a_program_runs_by_its_file_and_its_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", CHECKOUT / "train/run.py", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith("specdec run:") and "hydra" in imported and "torch" not in imported


def test_output_that_cannot_be_written_is_one_line_or_none():
    command, (reader, writer) = [sys.executable, "-m", "specdec", "--help"], os.pipe()
    os.close(reader)
    with Path("/dev/full").open("w") as full, os.fdopen(writer, "w") as unread:
        runs = [subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True) for out in (full, unread)]
    assert [(run.returncode, run.stderr.count("\n")) for run in runs] == [(2, 1), (141, 0)]
    assert "No space left" in runs[0].stderr


def test_a_wheel_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=CHECKOUT, check=True)
    site = tmp_path / "site packages"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    bundled = site / "specdec/_bundled"
    assert (site / "specdec/data/default_prompts.jsonl").is_file()
    for command, program in cli.COMMANDS.items():
        assert (bundled / program.file).is_file()
        assert (bundled / f"configs/{command}.yaml").is_file()

    result = subprocess.run(
        [sys.executable, "-m", "specdec", "run", "--info", "searchpath"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert str(bundled / "configs") in result.stdout
