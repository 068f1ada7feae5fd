"""The engine that `serve` builds from its keys, stepped here as its process would."""

import json
from dataclasses import asdict
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
from composing import settings_of
from tiny import save_drafter, save_target
from tiny_hybrid import save_hybrid

from specdec import Engine, SamplingParams
from specdec.commands.serve import ServeSettings
from specdec.server.wire import HEADER
from specdec.server.worker import Worker, load_engine, warm_up

TARGETS = {
    "dense": lambda folder: save_target(folder, tokenizer=True, num_hidden_layers=1),
    "generic": lambda folder: save_target(folder, "olmo2", tokenizer=True, num_hidden_layers=1),
    "hybrid": save_hybrid,
}


def worker_of(*keys):
    settings = settings_of("device=cpu", "engine.max_len=128", *keys, command="serve", schema=ServeSettings)
    assert settings.engine.draft == "auto"
    engine = load_engine(asdict(settings))
    warm_up(engine)
    return Worker(engine, SimpleNamespace(outbox=SimpleQueue()))


def ask(worker, request, prompt, choices, max_tokens):
    params = vars(SamplingParams(max_tokens=max_tokens, ignore_eos=True))
    own = {"prompt": prompt, "hint": [], "logprobs": None, "choices": [(choice, params) for choice in choices]}
    worker.handle(own | {"request": request, "cache_salt": ""}, None)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        *((kind, keys) for kind in TARGETS for keys in ("", "drafter.path={drafter}")),
        ("dense", "drafter=ngram engine.cache_tokens=64"),
        ("dense", "drafter=model drafter.path={target}"),
        ("hybrid", "drafter.path={drafter} engine.recurrent_cache=snapshots"),
    ],
)
def test_the_draft_is_chosen_automatically_for_every_kind_of_target(tmp_path, kind, keys):
    target = TARGETS[kind](tmp_path / "target")
    keys = keys.format(target=target, drafter=save_drafter(tmp_path / "drafter", target))
    worker = worker_of(f"target.path={target}", "target.dtype=float64", *keys.split())
    ask(worker, 0, [5, 6, 7], [0], max_tokens=8)
    worker.admit()
    while worker.engine.busy:
        worker.engine.step()
    worker.report()
    [(_, token_ids, *_)] = json.loads(worker.channel.outbox.get()[HEADER.size :])["updates"]
    plain = Engine.from_pretrained(target, device="cpu", dtype="float64", max_len=128)
    assert token_ids == plain.generate([[5, 6, 7]], SamplingParams(max_tokens=8, ignore_eos=True))[0].token_ids
    assert worker.capacity().context >= 64 - 8


def test_long_prompts_of_one_request_do_not_pile_up_before_a_newcomer(tmp_path):
    worker = worker_of(f"target.path={TARGETS['dense'](tmp_path)}", "engine.prefill_tokens=100")
    ask(worker, 0, [5] * 100, range(20), max_tokens=20)
    worker.admit()
    ask(worker, 1, [5], [20], max_tokens=1)
    worker.admit()
    assert list(worker.running) == [0, 20] and worker.occupancy().waiting == 21
    for choice in range(20):
        worker.handle({"abort": choice}, None)
    assert list(worker.running) == [20] and not worker.pending
