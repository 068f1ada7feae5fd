"""Prompts that the target writes, and mixes of sources."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from composing import settings_given
from tiny import save_target
from tiny_vision import save_image_target

from specdec.data.filters import SeenPrompts
from specdec.errors import SpecdecError
from specdec.jobs import job as job_module
from specdec.jobs.job import Job
from specdec.jobs.self_prompts import PromptFile

TOPICS = """
top_p: 1
topics:
  sums: {system: Maths, openings: [Add $n], endings: [" Why?"], max_tokens: 12}
  free: {max_tokens: 12}
words: {n: [1, 2, 3]}
"""
SELF = ["data=self", "data.topics=topics.yaml", "data.self_prompts=12"]
FILE = Path("out/self_prompts.jsonl")


@pytest.fixture(scope="module")
def brief_target(tmp_path_factory):
    """It has many end tokens, so that its random turns end soon."""
    return save_target(tmp_path_factory.mktemp("brief"), tokenizer=True, eos_token_id=[258, *range(100, 130)])


@pytest.fixture
def common(brief_target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("topics.yaml").write_text(TOPICS)
    for name, count in (("a", 60), ("b", 30)):
        Path(f"{name}.txt").write_text("".join(f"{name} {number}\n" for number in range(count)))
    return [f"target.path={brief_target}", "device=cpu", "out=out", "data.held_out=4"]


@pytest.fixture
def job_of(common):
    return lambda *keys: Job(settings_given("run", *common, *keys)[0])


@pytest.fixture
def loads():
    with patch.object(job_module, "load_target", wraps=job_module.load_target) as load:
        yield load


def ids(samples):
    return [sample.id for sample in samples]


def texts(samples):
    return [sample.prompt()[-1]["content"] for sample in samples]


def test_commands_share_the_prompts_and_each_loads_the_target_once(common, command_line, job_of, loads):
    small = ["sampling.max_tokens=8", "sampling.ignore_eos=true", "evaluate.timed_prompts=1", "wandb.mode=disabled"]
    command = command_line([], [*small, "train.dtype=float32", "train.steps=1"])
    status, _, log = command("run", *common, *SELF)
    assert (status, loads.call_count) == (0, 1), log
    assert "wrote 12 prompts" in log
    written = FILE.read_bytes()
    # Neither another seed, nor a count that is left out, nor a baseline's own folder leads to other prompts.
    status, _, log = command("evaluate", *common, *SELF[:2], "drafter=ngram", "seed=5")
    assert (status, loads.call_count) == (0, 2), log
    assert list(Path("out").rglob("self_prompts.jsonl")) == [FILE] and FILE.read_bytes() == written
    held = ids(job_of(f"data.path={FILE}").split[1])
    for folder in ("out", "out/ngram"):
        names = [output["name"] for output in json.loads(Path(folder, "eval.json").read_text())["outputs"]]
        assert names == [sample.name for sample in job_of(*SELF).split[1]]
    assert ids(job_of(*SELF).split[1]) == held and len(held) == 4 and loads.call_count == 2


def test_the_prompts_are_steered_and_seeded(job_of):
    samples = job_of(*SELF).samples
    rows = [json.loads(line) for line in FILE.read_text().splitlines()]
    assert [sample.prompt() for sample in samples] == [[{"role": "user", "content": row["prompt"]}] for row in rows]
    assert len({sample.group for sample in samples}) == 12 and {row["topic"] for row in rows} == {"sums", "free"}
    for row in rows:
        assert (row["prompt"].startswith("Add ") and row["prompt"].endswith(" Why?")) == (row["topic"] == "sums")
    assert ids(job_of(*SELF, "out=again", "regenerate.max_batch=7").samples) == ids(samples)
    assert ids(job_of(*SELF, "out=other", "data.self_seed=1").samples) != ids(samples)


def test_a_killed_run_goes_on_to_the_same_file(job_of):
    whole, note = ids(job_of(*SELF, "out=whole").samples), PromptFile.note

    def dying(file, row):
        if file.rows == 5:
            raise KeyboardInterrupt
        note(file, row)

    with patch.object(PromptFile, "note", dying), pytest.raises(KeyboardInterrupt):
        ids(job_of(*SELF).samples)
    FILE.write_bytes(FILE.read_bytes()[:-9])  # a kill can leave half a line
    assert ids(job_of(*SELF[:2]).samples) == whole
    assert FILE.read_bytes() == Path("whole", FILE.name).read_bytes()
    assert ids(job_of(*SELF, "data.self_prompts=8").samples) == whole[:8]
    assert ids(job_of(*SELF, "data.self_prompts=15").samples)[:12] == whole


@pytest.mark.parametrize("line_end", ["\r", "\r\n"])
def test_an_edited_file_keeps_its_rows(job_of, line_end):
    first = texts(job_of(*SELF).samples)
    FILE.write_bytes(line_end.join([*FILE.read_text().splitlines()[2:], '{"prompt": "Mine"}']).encode())
    now = texts(job_of(*SELF).samples)
    assert now[:11] == [*first[2:], "Mine"] and now[11] not in first


def test_a_whole_last_row_without_a_prompt_is_named_and_kept(job_of):
    assert len(job_of(*SELF).samples) == 12
    FILE.write_bytes(edited := FILE.read_bytes() + b'{"text": "Mine"}')
    with pytest.raises(SpecdecError, match=":13 is damaged"):
        job_of(*SELF)
    assert FILE.read_bytes() == edited


def test_prompts_of_other_settings_are_replaced_only_on_request(job_of):
    first = ids(job_of(*SELF).samples)
    with pytest.raises(SpecdecError, match=r"made with data\.self_seed=0, not 1"):
        job_of(*SELF, "data.self_seed=1")
    assert ids(job_of(*SELF, "data.self_seed=1", "overwrite=true").samples) != first
    assert len(FILE.read_text().splitlines()) == 12


def test_what_is_dropped(job_of):
    prompts = job_of(*SELF).self_prompts
    for text, reason, until, verdict in [
        (" two", "stop", None, ("Add two!", "kept")),
        (" two? It is", "length", "?", ("Add two?!", "kept")),
        (" two and", "length", "?", ("Add two and!", "cut off")),
        (" these:\n1", "stop", "\n", ("Add these:!", "cut off")),
        (" " + "two" * 300, "stop", None, ("Add " + "two" * 300 + "!", "cut off")),  # it would not fit the context
        (" ...\n", "stop", None, ("Add ...!", "junk")),
        (" two" * 9, "stop", None, ("Add" + " two" * 9 + "!", "junk")),
        ("  ONE", "stop", None, ("Add  ONE!", "duplicate")),
    ]:
        steering = replace(next(prompts.topics.longest()), opening="Add", ending="!", until=until)
        output = SimpleNamespace(text=text, finish_reason=reason)
        assert prompts.judged(steering, output, SeenPrompts(["add one"])) == verdict


def test_a_target_that_repeats_itself_is_stopped(job_of):
    Path("topics.yaml").write_text("{temperature: 0.000001, topics: {one: {max_tokens: 1}}}")
    with pytest.raises(SpecdecError, match=r"wrote only 0 of 12 prompts in 200 tries \(dropped 0 duplicates"):
        ids(job_of(*SELF).samples)


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ([*SELF, "train.compile=true"], "needs a GPU"),
        ([*SELF, "train.responses=given"], "come with no responses"),
        ([*SELF, "engine.max_len=20"], "The topic sums begins with"),
        ([*SELF, "data.path=a.txt"], "unset data.path"),
        (["data=self", "data.topics=absent.yaml"], "Cannot read absent.yaml"),
        (["data.self_prompts=5"], "add data=self"),
        (["data.mix.self={}", "data.mix.b.path=absent.txt"], "absent.txt does not exist; point data.mix.b.path="),
        (["data=self", "data.mix.b.path=b.txt"], "name every source there"),
        (["data.mix.self.weight=1", "data.mix.b.path=b.txt"], "data.mix.b has no weight"),
        (["data.mix.self.weight=0"], "give a number above 0"),
        (["data.mix.self=2"], "data.mix.self.weight=2"),
        (["data.mix.b.weight=1"], "data.mix.b has no path"),
        (["data.mix.b.file=b.txt"], "data.mix.b.file is unknown"),
        (["data.mix.a.path=a.txt", "data.mix.b.path=a.txt"], "data.mix.b has no prompt of its own"),
    ],
)
def test_faults_are_found_before_the_weights_load(common, command_line, loads, keys, fault):
    status, _, log = command_line([], ["train.steps=1", "wandb.mode=disabled"])("train", *common, *keys)
    assert status != 0 and fault in log and not loads.called


def test_a_target_for_images_is_refused(job_of, tmp_path):
    with pytest.raises(SpecdecError, match="is made for images"):
        job_of(*SELF, f"target.path={save_image_target(tmp_path / 'pages')}")


@pytest.mark.parametrize("weights", [(0.9, 0.1), (1, 3), None])
def test_every_prefix_holds_the_mix(job_of, weights):
    keys = ["data.mix.a.path=a.txt", "data.mix.b.path=b.txt"]
    held = job_of(*keys).split[1]
    sizes = Counter(a=60, b=30) - Counter(text[0] for text in texts(held))
    keys += [f"data.mix.{name}.weight={weight}" for name, weight in zip("ab", weights or ())]
    training, still_held = job_of(*keys).split
    first, second = weights or (sizes["a"], sizes["b"])
    sources = [text[0] for text in texts(training)]
    for size in range(len(sources) + 1):
        assert abs(sources[:size].count("a") - size * first / (first + second)) <= 0.5 + 1e-9
    used_up = [sources.count(name) == sizes[name] for name in "ab"]
    assert any(used_up) if weights else all(used_up)
    assert still_held == held and job_of(*keys, "data.max_train=7").split[0] == training[:7]


def test_a_prompt_that_two_sources_share_is_on_one_side_only(job_of):
    Path("b.csv").write_text("task\n" + "".join(f"A  {number}\n" for number in range(60)))
    keys = ["data.mix.a.path=a.txt", "data.mix.b.path=b.csv", "data.mix.b.prompt_column=task"]
    parts = job_of(*keys, "data.mix.b.template=Think, then say: {prompt}", "data.held_out=20").split
    training, held = ({text.split()[-1] for text in texts(part)} for part in parts)
    assert (len(training), len(held), training & held) == (50, 10, set())


def test_a_mix_from_yaml_with_presets_and_a_source_alone(job_of):
    Path("sums.jsonl").write_text("".join(f'{{"question": "{n} + 1?", "answer": "{n + 1}"}}\n' for n in range(20)))
    Path("mine/data").mkdir(parents=True)
    mix = "{self: {weight: 1}, gsm8k: {path: sums.jsonl, weight: 1}}"
    Path("mine/data/blend.yaml").write_text(f"defaults: [default, _self_]\nmix: {mix}")
    job, alone = job_of("-cd", "mine", "data=blend", *SELF[1:]), job_of("data=gsm8k", "data.path=sums.jsonl")
    assert job.samples == job_of(*SELF).samples + alone.samples
    assert job_of("data.mix.gsm8k.path=sums.jsonl").split == alone.split


def test_each_workload_has_its_own_folder_and_wandb_gets_no_template():
    workloads = [
        [],
        ["data=self"],
        ["data.mix.self={}", "data.mix.b.path=b.txt", "data.mix.b.template=Secret {prompt}"],
    ]
    settings = [settings_given("run", "device=cpu", "target.path=model", *keys)[0] for keys in workloads]
    assert [Path(each.out).name for each in settings] == ["model", "model-self", "model-self-b"]
    assert "Secret" not in json.dumps(settings[2].without_text())


def test_a_comparison_writes_its_test_prompts_beside_the_training_ones(common, command_line):
    fresh = "compare.data=[self data.self_seed=1 data.self_prompts=3 data.topics=topics.yaml]"
    small = ["sampling.max_tokens=4", "sampling.ignore_eos=true", "evaluate.timed_prompts=1", "wandb.mode=disabled"]
    lists = ["compare.drafters=[ngram]", fresh.replace("[", "[held-out, ")]
    assert command_line([], [])("compare", *common, *SELF, *small, *lists)[0] == 0
    assert [len(path.read_text().splitlines()) for path in (FILE, Path("out/self_prompts.self.jsonl"))] == [12, 3]
    status, _, log = command_line([], [])("compare", *common, *SELF, *small, fresh.replace("seed=1", "seed=0"))
    assert status == 2 and "training prompts again" in log
