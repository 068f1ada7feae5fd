"""What the real commands' keys get from a command line."""

import re
from pathlib import Path
from random import Random

import pytest
import yaml
from composing import settings_given
from omegaconf import OmegaConf

from specdec import SpecdecError, cli
from specdec.keys import PathText, programs_root
from specdec.overrides.mapping import settings_from
from specdec.overrides.resolvers import job_name, register_resolvers, run_name
from specdec.overrides.schema import Schema
from specdec.overrides.words import TEXTS, Words, as_text, parsed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # Hydra's parser warns of input that it finds ambiguous

AWKWARD = ["Convert this page, keeping tables.", "modèle/問題", "a,b", "it's [new] (v2): x=1", '"Hi" or "ho"', " a "]
AWKWARD += ["${HOME} ${ ${a:-b}", "{context} {prompt}", "{a:b}", "[a]", "range(3)", "a\nb\tc", r"\boxed \n \\ \(x\)"]
AWKWARD += ["007", "1.10", "1e3", "1_000", "true", "False", "inf", "None", "??", "#1 & 100%", "-x", "a~/b", "\udce9"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    register_resolvers()
    return tmp_path / "home"


def schema_of(command):
    program = cli.COMMANDS[command]
    return Schema(command, program.folder_key)


def values(schema, key, typed, sweeping=False):
    """What `key` gets in each job. Composing a whole config for each would take a hundred times as long."""
    (word,) = Words([f"{key}={typed}"], schema, sweeping, lambda _: {"hydra": {"mode": None}}).overrides()
    override = parsed(word)
    words = override.sweep_string_iterator() if override.is_sweep_override() else [word.partition("=")[2]]
    configs = [OmegaConf.create({"value": parsed(f"key={word}").value(), "seed": 7}) for word in words]
    found = [OmegaConf.to_container(config, resolve=True)["value"] for config in configs]
    return [as_text(value) if schema.types.get(key) in TEXTS else value for value in found]


def test_every_key_of_text_takes_what_is_typed():
    schemas = {key: schema for schema in map(schema_of, cli.COMMANDS) for key in schema.types}
    keys = [key for key, schema in schemas.items() if schema.types[key] in TEXTS]
    assert {"data.instruction", "evaluate.original", "wandb.name", "server.api_key", "drafts.data"} < {*keys}
    for key in keys:
        for text in Random(key).sample(AWKWARD, 4):
            assert values(schemas[key], key, text) == [text], key


@pytest.mark.parametrize("key", ["prompt", "data.instruction", "data.path", "train.features_dir", "wandb.name"])
def test_any_text_is_taken_as_typed(key):
    schema, random = schema_of("generate"), Random(0)
    pieces = [*"ab1 ,:=[](){}$\\~'\"é\n.?", "${", "true"]
    made = ["x" + "".join(random.choices(pieces, k=random.randrange(8))) for _ in range(60)]
    for text in AWKWARD + made:
        has_escape = re.search(r"\\[][(){}:=, ]|\\\$\{", text) and text not in AWKWARD
        if key == "prompt" or not has_escape:
            assert values(schema, key, text) == [text]


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        ("data.instruction", r"Convert\, please", "Convert, please"),
        ("data.instruction", r"Convert\ it\ \(now\)", "Convert it (now)"),
        ("data.instruction", "Seed ${seed}", "Seed 7"),
        ("data.instruction", r"Seed \${seed}", "Seed ${seed}"),
        ("train.features_dir", r"a\,b", "a,b"),
        ("wandb.name", r"lr\=1", "lr=1"),
        ("wandb.name", r"run\(2\)", "run(2)"),
        ("data.subset", "str(2024)", "2024"),
        ("evaluate.original", "NULL", None),
        ("drafter.path", "NULL", "NULL"),
        ("prompt", r"a\,b ${seed}", r"a\,b ${seed}"),
    ],
)
def test_hydras_own_spellings_mean_what_they_did_in_the_release(key, typed, expected):
    assert values(schema_of("generate"), key, typed) == [expected]


def test_the_home_folder_is_that_of_every_path_and_of_nothing_else(home):
    paths = set()
    for schema in map(schema_of, cli.COMMANDS):
        for key in (key for key, kind in schema.types.items() if kind in TEXTS):
            is_path = schema.types[key] == PathText
            assert values(schema, key, "~/x") == [str(home / "x") if is_path else "~/x"]
            assert is_path or not key.endswith(("path", "_dir", "_file")), f"{key} needs the type PathText"
            paths |= {key} if is_path else set()
    assert paths >= {"out", "drafter.code", "evaluate.original", "evaluate.held_out_from", "standard.shape"}
    assert paths >= {"training.shape", "server.target", "server.drafter", "server.data", "drafts.drafter"}
    assert values(schema_of("run"), "data.path", "~$draft.csv") == [str(Path.cwd() / "~$draft.csv")]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (r'["\n"]', ["\n"]),
        (r"['\n\n', '\tQ:']", ["\n\n", "\tQ:"]),
        (r"[\n]", ["\n"]),  # what a shell leaves of ["\n"]
        (r'["\\n", "\boxed{", "\u00e9\ud83d\ude00", "\""]', ["\\n", "\\boxed{", "é😀", '"']),
        ('["a, b", " c ","]"]', ["a, b", " c ", "]"]),
        ("[</s>, <|end|>, é, it's, [INST]]", ["</s>", "<|end|>", "é", "it's", "[INST]"]),
        (r"[1.10,007,true,a\,b]", ["1.10", "007", "true", "a,b"]),
        ("[${HOME},${seed}]", ["${HOME}", 7]),
        ("[]", []),
        ("Q: é", ["Q: é"]),
        ("'a, b'", ["a, b"]),
        (r"\n", ["\n"]),
    ],
)
def test_a_list_of_texts(typed, expected):
    assert values(schema_of("run"), "sampling.stop", typed) == [expected]


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        ("wandb.name", "é,1.10,null", ["é", "1.10", None]),
        ("wandb.name", "'a,b','c'", ["a,b", "c"]),
        ("wandb.name", "${oc.env:UNSET_NAME,a},s${seed}", ["a", "s7"]),
        ("train.loss", "kl, cross_entropy", ["kl", "cross_entropy"]),
        ("train.loss", "choice(kl,cross_entropy)", ["kl", "cross_entropy"]),
        ("data.instruction", "Read, please.,Lis", ["Read, please.", "Lis"]),
        ("sampling.stop", r'["\n"],[a,b],[]', [["\n"], ["a", "b"], []]),
        ("drafter.options.size", "1,2", [1, 2]),
        ("drafter.options.name", "é,b", ["é", "b"]),
    ],
)
def test_commas_sweep(key, typed, expected):
    assert values(schema_of("run"), key, typed, sweeping=True) == expected


def test_a_whole_command_line(home):
    (settings,) = settings_given(
        "generate",
        *("device=cpu", "out=~/o ${x}", r'sampling.stop=["\n"]', "data.instruction=Convert this page, keeping tables."),
        *("evaluate.original=modèle", "train.features_dir=~/x", "wandb.name=lr-${train.clip}", "wandb.group=1.10"),
        *("data.chat_template_kwargs.enable_thinking=false", 'data.chat_template_kwargs={"a": ["é"]}', "prompt=007"),
        *(
            "drafter=ngram",
            "evaluate.batch_sizes=8",
            "drafter.options.longest=2",
            "drafter.options.x=1",
            "drafter.options.y.z=é, ${HOME}",
        ),
    )
    assert (settings.out, settings.train.features_dir) == (f"{home}/o ${{x}}", f"{home}/x")
    assert (settings.sampling.stop, settings.prompt, settings.evaluate.original) == (["\n"], "007", "modèle")
    assert settings.data.instruction == "Convert this page, keeping tables." and settings.evaluate.batch_sizes == [8]
    assert (settings.wandb.name, settings.wandb.group) == ("lr-1.0", "1.10")
    assert settings.data.chat_template_kwargs == {"enable_thinking": False, "a": ["é"]}
    assert settings.drafter.options == {"longest": 2, "shortest": 1, "x": 1, "y": {"z": "é, ${HOME}"}}


def test_a_preset_of_ones_own_wins_over_a_shipped_one(home):
    presets = {"experiment/methods": "# @package _global_\nseed: 7", "drafter/dspark": "defaults: [dspark]"}
    for name, text in presets.items():
        Path("mine", name).parent.mkdir(parents=True)
        Path("mine", f"{name}.yaml").write_text(text)
    assert settings_given("run", "--config-dir", "mine", "experiment=methods")[0].seed == 7
    given = {"hydra.searchpath": ["file://mine"], "experiment": "methods"}
    assert settings_from(given, Schema("run"), programs_root() / "configs").seed == 7
    with pytest.raises(SpecdecError, match="among its own defaults"):
        settings_given("run", "--config-dir", "mine", "drafter=dspark")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"seed: 1", "first line must be"),
        ("# @package _global_".encode("utf-8-sig"), "byte order mark"),
        ("# @package _global_".encode("utf-16"), "not in UTF-8"),
    ],
)
def test_a_faulty_experiment_is_told_why(home, content, expected):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_bytes(content)
    with pytest.raises(SpecdecError, match=expected):
        settings_given("run", "--config-dir", "mine", "experiment=own")


def test_a_list_for_a_dict_is_told_the_form():
    with pytest.raises(SpecdecError, match=r"data\.mix takes entries by name"):
        settings_given("run", "data.mix=[a.jsonl,b.jsonl]")


def test_an_experiment_of_ones_own_may_sweep_and_name_the_home_folder(home):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/two.yaml").write_text("# @package _global_\nout: ~/two\nhydra: {mode: MULTIRUN}")
    jobs = settings_given("run", "device=cpu", "--config-dir", "mine", "experiment=two", "train.optimizer=adamw,muon")
    assert [(job.train.optimizer, Path(job.out).parent) for job in jobs] == [
        ("adamw", home / "two"),
        ("muon", home / "two"),
    ]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("prompt=Hi", "unknown key 'prompt'; (?!did you mean 'prompt')"),  # another command's
        ("sampling.stop=a,b", "write a list"),
        ('sampling.stop=["a"', "cannot parse"),
        ("device=tpu", "^Unknown device"),
    ],
)
def test_a_fault_is_named(word, expected):
    with pytest.raises(SpecdecError, match=expected):
        settings_given("run", word)


def test_the_config_can_be_shown_resolved(capsys):
    assert settings_given("run", "--cfg", "job", "device=cpu", "--resolve") == []
    assert yaml.safe_load(capsys.readouterr().out)["evaluate"]["batch_sizes"] == [1]


def test_folders_are_named_within_a_file_systems_limit():
    assert run_name("org/model", "data/a.jsonl.gz") == run_name("org/model", "a.jsonl") == "model-a"
    assert len({job_name("問" * 99 + end) for end in "ab"}) == 2 and len(job_name("問" * 100).encode()) <= 255
