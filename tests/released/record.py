"""Records what a release offers and what it writes, for the tests beside this file. Run it on the release's own code:

    git archive <commit> | tar -x -C <checkout>
    PYTHONPATH=<checkout>:<checkout>/tests python tests/released/record.py tests/released/<version>

The folder is never changed afterwards. The target and all prompts are made here, and the weights are random.
"""

import dataclasses
import inspect
import json
import os
import re
import shutil
import signal
import sys
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from unittest.mock import MagicMock

import torch
import yaml
from omegaconf import OmegaConf
from PIL import Image
from runs import signalled
from tiny import save_target
from tiny_vision import write_pdf
from transformers import AutoModelForCausalLM

import specdec
from specdec import Engine, SamplingParams, SpecdecError, cli
from specdec.data.reading import read_samples
from specdec.engine.settings import EngineSettings
from specdec.server import schema
from specdec.server.app import build_app
from specdec.server.metrics import Metrics
from specdec.server.wire import Capacity

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
COMMON = ["target.path=target", "data.path=prompts.jsonl", "device=cpu", "sampling.max_tokens=8", "data.held_out=2"]
COMMON += ["evaluate.timed_prompts=1", "wandb.mode=disabled"]
TRAINING = [*COMMON, "drafter.layers=1", "drafter.block_size=4", "drafter.feature_layers=2", "drafter.selector_rank=4"]
TRAINING += ["train.dtype=float32", "train.steps=8", "train.tokens=96", "train.anchors=8", "train.log_every=1"]
CACHING = [*TRAINING, "data.max_train=2", "train.features=disk", "train.features_dir=features"]
CACHING += ["train.loss=cross_entropy", "train.slot_weights=decay", "train.vocabulary=seen"]

# Each run's keys. The first has a CPU's default objective, and the second stands for a run on a GPU.
RUNS = {"dflash2": TRAINING, "dflash": [*TRAINING, "drafter=dflash", "train.optimizer=muon"]}
CHOSEN_BY_A_GPU = {"dflash2": [], "dflash": ["train.loss=kl", "train.slot_weights=dpace"]}
STOP = 3
SWEEP = ["-m", *COMMON, "drafter=ngram", "drafter.options.longest=2,3", "train.features_dir=cache", "wandb.name=a-1"]

PROMPTS = [
    *({"prompt": text} for text in ("One", "Two é", "Three 問", " four ", "Five\nlines")),
    {"prompt": "Six", "response": "6"},
    {"instruction": "Seven", "input": "7"},
    {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Eight"}]},
    {"messages": [{"role": "user", "content": "Nine"}, {"role": "assistant", "content": "9"}]},
    {"conversations": [{"from": "human", "value": "Ten"}, {"from": "gpt", "value": "10"}]},
]
PROBE = [[5, 9, 200, 31], [77] * 6]  # prompts to decode with what was written


def command(*arguments):
    """Gives what it printed."""
    sys.argv = ["specdec", *arguments]
    with redirect_stdout(StringIO()) as printed, suppress(SystemExit):
        if cli.main():
            raise RuntimeError(f"{arguments} failed")
    return printed.getvalue()


def write_inputs():
    save_target("target", tokenizer=True, **SMALL)
    AutoModelForCausalLM.from_pretrained("target", dtype=torch.bfloat16).save_pretrained("target")
    Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PROMPTS))
    write_pdf("inputs/pages.pdf", ["one", "two"])
    Image.new("RGB", (8, 8), "red").save("inputs/picture.png")
    Path("inputs/table.csv").write_text('id,question,answer\n1,"One, ""two""",3\n2,Four,5\n')
    Path("inputs/lines.txt").write_text("One\n\n Two \n")
    Path("inputs/tokens.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')


def write_files():
    for name, keys in RUNS.items():
        command("run", *keys, *CHOSEN_BY_A_GPU[name], f"out={name}")
        with signalled(STOP, signal.SIGTERM):
            command("train", *keys, *CHOSEN_BY_A_GPU[name], f"out=stopped-{name}", "wandb.mode=offline")
        for path in Path(f"stopped-{name}/wandb").iterdir():  # all but our own file is wandb's
            if path.name != "specdec.json":
                path.unlink() if path.is_symlink() else shutil.rmtree(path)
    Path("dflash/report.html").unlink()
    page = Path("dflash2/report.html")  # only its head is ever read, which says who wrote it
    page.write_text("".join(page.read_text().splitlines(keepends=True)[:5]))
    command("export", *COMMON, "out=dflash2")
    command("export", *COMMON, "out=dflash", "export.layout=speculators")
    command("generate", *COMMON, "drafter.path=dflash2", "out=generated")
    command("quantize", *COMMON, "quant=mixed", "out=quantized")
    command("bench", "device=cpu", "suites=[memory]", "out=bench")
    for fp8 in ("false", "true"):
        command("train", *CACHING, f"train.fp8_features={fp8}", f"out=cached-fp8-{fp8}")
        shutil.rmtree(f"cached-fp8-{fp8}/drafter")
    for path in Path().rglob("*"):  # some files name the folder that they were written in
        if path.suffix in (".json", ".md"):
            path.write_bytes(path.read_bytes().replace(os.fsencode(Path.cwd()) + b"/", b""))


def decoded(target, drafter=None):
    engine = Engine.from_pretrained(target, drafter, "cpu", "float32", draft="chain")
    outputs = engine.generate(PROBE, SamplingParams(max_tokens=12))
    return [{"token_ids": output.token_ids, "refused_ids": output.refused_ids} for output in outputs]


def values():
    """What the release reads from its files, and how a later one can run the same commands."""
    drafters = ["dflash2", "dflash/drafter", "dflash2/export/dflash", "dflash/export/speculators"]
    inputs = ["prompts.jsonl", *sorted(map(str, Path("inputs").iterdir()))]
    command("evaluate", *SWEEP, "out=sweep")
    jobs = sorted(path.name for path in Path("sweep").iterdir() if path.is_dir())
    shutil.rmtree("sweep")
    return {
        "keys": RUNS | {"common": COMMON, "caching": CACHING, "sweep": SWEEP},
        "stop": STOP,
        "sweep_folders": jobs,
        "probe": PROBE,
        "drafters": {drafter: decoded("target", drafter) for drafter in drafters},
        "quantized": decoded("quantized/target"),
        "samples": {path: [[sample.id, sample.group] for sample in read_samples(path)] for path in inputs},
    }


def defaults(name):
    config = OmegaConf.create(command(name, *(["device=cpu"] if name != "report" else []), "--cfg", "job"))
    return OmegaConf.to_container(config, resolve=True)


def flattened(config, prefix=""):
    for key, value in config.items():
        if isinstance(value, dict) and value and key != "ladder":  # its rungs' names are no keys
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def choices(name, keys):
    """Of the keys that answer a wrong word with a list of the right ones."""
    for key in keys:
        try:
            cli.run_program(cli.find_program(name), ["device=cpu", "out=choices", "data.path=absent", f"{key}=zzz"])
        except SpecdecError as error:
            if listed := re.search(r"'zzz': choose one of (.*)\.$", str(error)):
                yield key, listed[1].split(", ")


def parameters(function):
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        described.append(f"{parameter.kind.name} {parameter.name}{default}")
    return described


def members(cls):
    """Those that the class itself defines, with a method's parameters."""
    names = {*vars(cls), *inspect.get_annotations(cls)}
    public = sorted(name for name in names if not name.startswith("_") or name == "__init__")
    return {name: parameters(own) if inspect.isroutine(own := getattr(cls, name, None)) else None for name in public}


def surface():
    configs = cli.programs_root() / "configs"
    keys = {name: dict(flattened(defaults(name))) for name in cli.COMMANDS}
    words = {name: [key for key, value in keys[name].items() if isinstance(value, str)] for name in keys}
    own_words = {name: sorted({*words[name]} - {*words["run"]}) for name in ("export", "quantize")}
    chosen = {name: dict(choices(name, own)) for name, own in ({"run": words["run"]} | own_words).items()}
    shutil.rmtree("choices")
    flags = re.findall(r"^(--[\w,-]+) :", command("run", "--hydra-help"), re.MULTILINE)
    engine = Engine.from_pretrained("target", device="cpu")
    routes = build_app(engine.target.frontend, MagicMock(places=1), MagicMock(api_key=None)).routes
    metrics = Metrics(Capacity(1, 1, 1, 1))
    bodies = ("ChatBody", "TextBody", "Message", "Part", "ImageUrl", "StreamOptions", "Prediction")
    return {
        "flags": sorted(",".join(flags).split(",")),
        "keys": keys,
        "choices": chosen,
        "presets": sorted(f"{path.parent.name}={path.stem}" for path in configs.glob("*/*.yaml")),
        "exports": {name: members(getattr(specdec, name)) for name in specdec.__all__},
        "engine_attributes": [name for name in vars(engine) if not name.startswith("_")],
        "engine_settings": dataclasses.asdict(EngineSettings()),
        "routes": sorted(f"{method} {route.path}" for route in routes for method in route.methods),
        "metrics": sorted(family.name for family in metrics.registry.collect()),
        "request_fields": {
            name: sorted({*body.model_fields, *body.ignored, *body.idle})
            for name, body in ((name, getattr(schema, name)) for name in bodies)
        },
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    (folder / "files").mkdir(parents=True)
    os.chdir(folder / "files")
    write_inputs()
    write_files()
    for name, content in {"values": values(), "surface": surface()}.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(content, default_flow_style=None, width=118))
