"""Whether the engine that the standard benchmark times is right, once acceptance is not forced.

The drafts are right for exactly as long as a schedule says.
With random weights and rounded activations, an output leaves that of any other run within a few tokens, at a
near-tie, so no earlier output can serve as the script. But a pick depends only on the drafts before it. So each step
is rehearsed: run, undone and run again with its own picks as drafts, until it brings nothing new.
"""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from specdec.bench.decoding import StandardSettings, Workload
from specdec.cache.pages import CacheLayout
from specdec.cache.recurrent import HybridCache
from specdec.drafters.dflash.checkpoint import DFlashCheckpoint
from specdec.drafters.dflash.drafter import DFlashDrafter
from specdec.drafters.interface import DraftInput, Proposal
from specdec.engine.engine import Engine
from specdec.engine.launchers import GraphLauncher, Launcher
from specdec.engine.output import Output
from specdec.engine.runner import Runner, Step
from specdec.engine.seams import Launch, OpenEngine
from specdec.errors import SpecdecError, require
from specdec.evaluation.differences import tie_bound
from specdec.evaluation.judge import Judge
from specdec.sampling.params import SamplingParams
from specdec.targets.frontend import EncodedPrompt
from specdec.targets.target import Target

NOISIER_THAN_PLAIN, STANDARD_ERRORS = 2, 4


class ScriptedDFlash(DFlashDrafter):
    """Does all of DFlash's work. Then the drafts that are to be kept become the script's, and the next one wrong.

    schedules: for each request, in the order of admission and over again, the tokens that each step is to keep.
    """

    def __init__(self, checkpoint: DFlashCheckpoint, prompt_tokens: int, schedules: Tensor) -> None:
        super().__init__(checkpoint)
        self.schedules, self.anchors_at = schedules, prompt_tokens + schedules.cumsum(1) - schedules
        self.admitted = cycle(range(len(schedules)))

    def attach(self, target: Target, layout: CacheLayout) -> None:
        super().attach(target, layout)
        shape = len(self.schedules), layout.pages_per_slot * layout.page_size
        self.script = torch.zeros(shape, dtype=torch.int64, device=layout.device)
        self.wanted = torch.ones(shape, dtype=torch.int64).scatter(1, self.anchors_at, self.schedules).to(layout.device)
        self.requests = torch.zeros(layout.slots, dtype=torch.int64, device=layout.device)

    def reset(self, slot: int) -> None:
        super().reset(slot)
        self.requests[slot].fill_(next(self.admitted))

    def propose(self, request: DraftInput) -> Proposal:
        drafts = super().propose(request).tokens
        rows, starts = self.requests[request.batch.slots, None], request.batch.starts[:, None]
        depth = torch.arange(1, self.block_size, device=drafts.device)
        right, wanted = self.script[rows, starts + depth], self.wanted[rows, starts]
        wrong = (right + 1) % self.config.vocab_size
        return Proposal(torch.where(depth < wanted, right, torch.where(depth == wanted, wrong, drafts)))


def rehearsing(launch: Launch, runner: Runner, drafter: ScriptedDFlash) -> Launch:
    """`launch`, but it writes the drafter's script as it goes."""
    state, cache = runner.state, runner.cache
    # Keys and values need no undoing: the same step overwrites them.
    changing = [state.counters, *(cache.recurrent.tensors if isinstance(cache, HybridCache) else [])]
    at = torch.arange(state.tokens.shape[1], device=state.device)

    def rehearse(slots: Sequence[int], *rest: object) -> Step:
        saved, rows = [tensor.clone() for tensor in changing], drafter.requests[slots]
        for _ in range(drafter.block_size):  # each try settles at least one more token
            result, before = launch(slots, *rest), drafter.script[rows]
            drafter.script[rows] = torch.where(at <= state.lengths[slots, None], state.tokens[slots], before)
            if torch.equal(drafter.script[rows], before):
                return result
            for tensor, copy in zip(changing, saved, strict=True):
                tensor.copy_(copy)
        return launch(slots, *rest)

    return rehearse


class RandomWeightsJudge(Judge):
    """With random weights every place is alike, so one bound serves them all, and many estimate it better than one."""

    def __init__(self, workload: Workload, new_tokens: int) -> None:
        super().__init__(workload.target, workload.sized(1, new_tokens))
        self.allowance: float | None = None

    def shares(self, output: Output, params: SamplingParams) -> Tensor:
        """How far each token is behind the pass's own choice, as a share of what rounding can explain."""
        prompt, tokens = EncodedPrompt(output.prompt_token_ids), output.token_ids
        states = self.states(prompt, tokens)
        if self.allowance is None:
            self.allowance = float(self.allowances(prompt, tokens, states).square().mean().sqrt())
        logits = self.logits(states)
        bound = tie_bound(float(logits.max()), self.target.dtype) + self.allowance
        return self.gaps(logits, prompt.token_ids, tokens, params, logits.new_full([len(tokens)], bound))[0] / bound


def without_repeats(gaps: Tensor, outputs: list[Output]) -> Tensor:
    """One gap for each distinct token of an output, since every round of a loop gives much the same ones."""
    places = ({token: at for at, token in enumerate(output.token_ids)}.values() for output in outputs)
    return torch.cat([row[list(at)] for row, at in zip(gaps, places, strict=True)])


def eager_twin(graphs: GraphLauncher) -> Launch:
    """Pads its rows as the graphs do, since the sums' order can depend on the shapes."""
    eager = Launcher(graphs.runner, graphs.max_batch)

    def launch(slots: list[int], *rest: Any) -> Step:
        return eager(slots + [graphs.padding] * (graphs.bucket(len(slots)) - len(slots)), *rest).first(len(slots))

    return launch


def check_batch(workload: Workload, judge: RandomWeightsJudge, batch: int, new_tokens: int) -> dict[str, Any]:
    settings, block = workload.settings, workload.settings.block_size
    assert workload.checkpoint is not None
    schedules = torch.stack([1 + torch.randperm(block) for _ in range(batch)])
    drafter = ScriptedDFlash(workload.checkpoint, settings.prompt_tokens, schedules)
    sized, prompts = workload.sized(batch, new_tokens), workload.prompts(batch)
    engine = OpenEngine(workload.target, drafter, sized)
    params = [workload.params(new_tokens).for_request(index) for index in range(batch)]
    timed = engine.launcher
    engine.generate_through(rehearsing(timed, timed.runner, drafter), prompts, params)
    outputs = engine.generate(prompts, params)
    eager = engine.generate_through(eager_twin(timed), prompts, params) if isinstance(timed, GraphLauncher) else None
    plain = Engine(workload.target, None, sized).generate(prompts, params)
    gaps, plain_gaps = (torch.stack([judge.shares(*pair) for pair in zip(run, params)]) for run in (outputs, plain))

    failed = f"The check failed at batch {batch}"
    for name, found in (("plain decoding", plain_gaps), ("speculation", gaps)):
        if wrong := (~(found <= 1)).nonzero().tolist():
            (request, at), worst = wrong[0], float(found.max())
            raise SpecdecError(
                f"{failed}: {name} gave {len(wrong)} of {found.numel()} tokens that no near-tie explains, first token "
                f"{at} of request {request}, and up to {worst:.1f} times the bound. Do not rely on this setup."
            )
    # A fault too small to pass the bound anywhere still shows in the mean, which grows with the error's square.
    ours, theirs = without_repeats(gaps, outputs), without_repeats(plain_gaps, plain)
    error = ours.std(correction=0) * (1 / len(ours) + NOISIER_THAN_PLAIN**2 / len(theirs)) ** 0.5
    require(
        ours.mean() <= NOISIER_THAN_PLAIN * theirs.mean() + STANDARD_ERRORS * error,
        f"{failed}: speculation's mean gap is {ours.mean():.3f} of the bound, and plain decoding's only "
        f"{theirs.mean():.3f}, which rounding does not explain. Do not rely on this setup.",
    )
    for request, (replayed, called) in enumerate(zip(outputs, eager or [])):
        same = [a == b for a, b in zip(replayed.token_ids, called.token_ids, strict=True)]
        if not all(same) or replayed.step_lengths != called.step_lengths:
            where = "the tokens that its steps keep" if all(same) else f"token {same.index(False)}"
            raise SpecdecError(
                f"{failed}: graph replay and the eager step differ in request {request}, at {where}. "
                "Do not rely on this setup's graphs."
            )
    for request, (output, schedule) in enumerate(zip(outputs, schedules.tolist(), strict=True)):
        require(
            output.step_lengths == schedule,
            f"{failed}: the steps of request {request} kept {output.step_lengths}, not {schedule}, so the same step "
            "does not always give the same tokens. Do not rely on this setup.",
        )
    return {
        "batch": batch,
        "kept_lengths": len({length for output in outputs for length in output.step_lengths}),
        "tokens": gaps.numel(),
        "near_ties": int((gaps > 0).sum()),
        "plain_near_ties": int((plain_gaps > 0).sum()),
        "widest_gap": float(gaps.max()),
        "plain_widest_gap": float(plain_gaps.max()),
        "allowance": judge.allowance,
        "graph_replay": "no graphs" if eager is None else "equals eager",
    }


def check_decoding(settings: StandardSettings, device: torch.device) -> list[dict[str, Any]]:
    require(settings.setup.drafter != "none", "The suite check needs a drafter: set standard.setup.drafter=dflash2.")
    workload = Workload(settings, settings.setup, device)
    new_tokens = 1 + sum(range(1, settings.block_size + 1))  # the first token, and a step of every length
    judge = RandomWeightsJudge(workload, new_tokens)
    return [check_batch(workload, judge, batch, new_tokens) for batch in settings.batch_sizes]
