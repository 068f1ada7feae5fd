"""Regeneration at a large batch, and features that overflow to the host."""

import pytest
import torch
from runs import rows
from tiny import save_target

from specdec import Engine, SamplingParams
from specdec.engine import bulk
from specdec.engine.recorder import FeatureRecorder
from specdec.engine.settings import EngineSettings
from specdec.jobs import examples as stage
from specdec.targets.target import load_target
from specdec.training import examples
from specdec.training.batches import training_batches
from specdec.training.examples import Example, HeldExamples
from specdec.training.views import ExamplesView


@pytest.fixture
def small_is_large(monkeypatch):
    for module in (bulk, stage):
        monkeypatch.setattr(module, "LARGE_BATCH", 4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mean_len", [0, 40])  # the first leaves too few pages for the batch
def test_bursts_give_the_tokens_and_features_of_single_steps(tmp_path, small_is_large, mean_len, device):
    target = load_target(save_target(tmp_path), device, "float32")
    prompts = [list(range(1 + n, 3 + 2 * n)) for n in range(20)]
    params = [SamplingParams(1 + 7 * n % 30, 1.0, seed=n, stop_token_ids=range(n, n + 12)) for n in range(20)]

    def decode(kind, settings):
        engine = kind(target, recorder := FeatureRecorder([0, 2]), settings)
        return {
            index: (output, recorder.read(output))
            for index, output in engine.stream(prompts, params)
            if output.finish_reason
        }

    single = decode(Engine, EngineSettings(8, 64, page_size=16))
    bursts = decode(bulk.BulkEngine, bulk.BulkSettings(8, 64, page_size=16, overlap=True, mean_len=mean_len))
    assert {output.finish_reason for output, _ in single.values()} == {"stop", "length"}
    assert max(length for output, _ in bursts.values() for length in output.step_lengths) == bulk.BURST
    for index, (output, features) in single.items():
        assert (bursts[index][0].token_ids, bursts[index][0].finish_reason) == (output.token_ids, output.finish_reason)
        torch.testing.assert_close(bursts[index][1], features, atol=1e-3, rtol=0)


def test_a_request_that_grows_has_pages_for_the_bursts_that_are_not_yet_read(tmp_path, small_is_large, monkeypatch):
    monkeypatch.setattr("specdec.engine.reservations.TOKENS_AT_ONCE", 0)
    target, prompts = load_target(save_target(tmp_path), "cpu"), [[n] * (1 + n) for n in range(8)]
    params = SamplingParams(70, 1.0, seed=0, ignore_eos=True)
    engine = bulk.BulkEngine(target, None, bulk.BulkSettings(8, 80, 320, page_size=16, overlap=True))
    grown, alone = (each.generate(prompts, params) for each in (engine, Engine(target, None, EngineSettings(1, 80))))
    assert [output.token_ids for output in grown] == [output.token_ids for output in alone]
    assert sum(output.first_token_at == grown[0].first_token_at for output in grown) > 4, "four fit in full"


def test_a_large_batch_stores_the_same_responses_and_says_its_rate(specdec, small_is_large):
    keys = "regenerate", "train.dtype=float32"
    specdec(*keys, "regenerate.max_batch=4", "out=small")
    status, printed = specdec(*keys, "regenerate.max_batch=8", "out=large")
    small, large = ({row["id"]: row for row in rows(f"{out}/responses.jsonl")} for out in ("small", "large"))
    assert status == 0 and small == large
    assert f"{sum(len(row['token_ids']) for row in large.values()):,} response tokens in " in printed


@pytest.mark.parametrize("fp8", [False, True])
def test_features_that_are_moved_share_a_block_and_keep_their_values(fp8):
    made = [Example.create([1], [2] * n, torch.randn(n, 3, 16, dtype=torch.bfloat16), fp8) for n in (5, 2, 9)]
    before = [example.features for example in made]
    with examples.Mover() as mover:
        mover.start(made, examples.CPU)
        mover.finish()
    assert len({example.features.untyped_storage().data_ptr() for example in made}) == 1
    for example, features in zip(made, before, strict=True):
        assert example.features.dtype == features.dtype and torch.equal(example.features.float(), features.float())


@pytest.mark.gpu
def test_features_on_the_host_give_the_same_batches(monkeypatch):
    device = torch.device("cuda", 0)

    def batch(home):
        torch.manual_seed(0)
        made = [Example.create([1] * 3, [2] * 8, torch.randn(10, 3, 16, device=device), True) for _ in range(5)]
        view = ExamplesView(HeldExamples(enumerate(made), 4, device), {n: n for n in range(5)}, [2, 0])
        assert {example.features.device.type for example in made} == {home}
        return next(training_batches(view, 128, 4, 2, 0, device))

    held = batch("cuda")
    monkeypatch.setattr(examples, "free_bytes", lambda device: 0 if device.type == "cuda" else 2**40)
    spilled = batch("cpu")
    assert torch.equal(held.features.float(), spilled.features.float()) and torch.equal(held.scales, spilled.scales)


def test_a_view_picks_its_layers_from_a_whole_batch():
    cpu, features = torch.device("cpu"), torch.randn(5, 10, 3, 16)

    def held(layers):
        return HeldExamples(enumerate(Example.create([1] * 3, [2] * 8, x[:, layers], True) for x in features), 4, cpu)

    view = ExamplesView(held([0, 1, 2]), {n: n for n in range(5)}, [2, 0])
    viewed, own = (next(training_batches(source, 128, 4, 2, 0, cpu)) for source in (view, held([2, 0])))
    assert torch.equal(viewed.features.float(), own.features.float()) and torch.equal(viewed.scales, own.scales)
