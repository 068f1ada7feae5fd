"""Whether the engine that the standard benchmark times is right, once acceptance is no longer forced."""

from typing import Any

import torch
from torch import Tensor

from specdec.bench.decoding import StandardSettings, Workload
from specdec.bench.scripting import Launch, ScriptedDFlash, rehearsing
from specdec.engine.engine import Engine
from specdec.engine.launchers import GraphLauncher, Launcher
from specdec.engine.output import Output
from specdec.engine.runner import Step
from specdec.errors import SpecdecError, require
from specdec.evaluation.differences import tie_bound
from specdec.evaluation.judge import Judge
from specdec.sampling.params import SamplingParams
from specdec.targets.frontend import EncodedPrompt

NOISIER_THAN_PLAIN, STANDARD_ERRORS = 2, 4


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
    return torch.cat([own[list(at)] for own, at in zip(gaps, places, strict=True)])


def eager_twin(graphs: GraphLauncher) -> Launch:
    """Pads its rows as the graphs do, since the sums' order can depend on the shapes."""
    eager = Launcher(graphs.runner, graphs.max_batch)

    def launch(slots: list[int], *rest: Any) -> Step:
        step = eager(slots + [graphs.padding] * (graphs.bucket(len(slots)) - len(slots)), *rest)
        return step._replace(result=step.result[: len(slots)])

    return launch


def check_batch(workload: Workload, judge: RandomWeightsJudge, batch: int, new_tokens: int) -> dict[str, Any]:
    settings, block = workload.settings, workload.settings.block_size
    assert workload.checkpoint is not None
    schedules = torch.stack([1 + torch.randperm(block) for _ in range(batch)])
    drafter, sized = (
        ScriptedDFlash(workload.checkpoint, settings.prompt_tokens, schedules),
        workload.sized(batch, new_tokens),
    )
    engine, prompts = Engine(workload.target, drafter, sized), workload.prompts(batch)
    params = [workload.params(new_tokens).for_request(index) for index in range(batch)]
    timed: Launch = engine._launch

    def decode(launch: Launch) -> list[Output]:
        engine._launch = launch  # type: ignore[assignment]
        return engine.generate(prompts, params)

    decode(rehearsing(timed, engine._runner, drafter))
    outputs = decode(timed)
    eager = decode(eager_twin(timed)) if isinstance(timed, GraphLauncher) else None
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
