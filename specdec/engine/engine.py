"""The one engine under regeneration, evaluation and generation."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from threading import RLock
from time import perf_counter
from typing import Any

import torch

from specdec.drafters.interface import Drafter
from specdec.drafters.methods import read_checkpoint
from specdec.drafters.trainable import Method
from specdec.engine.automatic import Automatic
from specdec.engine.drafts import CHAIN, NO_DRAFT, Draft
from specdec.engine.hints import Hints
from specdec.engine.launchers import GraphLauncher, Launcher, Readback
from specdec.engine.output import Output
from specdec.engine.pairing import doubtful_first, naming_prompt, paired
from specdec.engine.prefill_graphs import PrefillGraphs
from specdec.engine.request import Request
from specdec.engine.runner import NoDrafter, Runner, Step
from specdec.engine.scheduler import Scheduler
from specdec.engine.settings import EngineSettings
from specdec.engine.text import TextStream
from specdec.errors import SpecdecError, require
from specdec.quant.layers import Execution
from specdec.sampling.logprobs import MOST_ALTERNATIVES
from specdec.sampling.params import SamplingParams
from specdec.sampling.sampler import Mode
from specdec.targets.config import read_target_config
from specdec.targets.frontend import EncodedPrompt, Expected, Frontend, Prompt
from specdec.targets.target import Target, load_target


class Engine:
    """Continuous batching with lossless speculation. It serves one thread at a time, and refuses a second."""

    def __init__(self, target: Target, drafter: Drafter | None = None, settings: EngineSettings | None = None) -> None:
        settings = settings or EngineSettings()
        if drafter is None:
            drafter = NoDrafter(block_size=1 + (settings.hint_tokens or 0))
        check_drafter(drafter, target)
        on_gpu = target.device.type == "cuda"

        self.target, self.max_batch, self.max_len = target, settings.max_batch, settings.context_limit(target.config)
        self._layout = settings.layout(target, drafter, self.max_len)
        self.uses_graphs = settings.uses_graphs(target, drafter)  # after the layout, which loads a small model
        has_room = self._layout.saved_states > 0 or not target.config.is_hybrid
        self._shares_prefixes = settings.prefix_cache and drafter.shares_prefixes and has_room
        self._scheduler = Scheduler(self._layout, settings.prefill_tokens, drafter.cell_lookahead, self._burst)
        self._drafts = drafts = settings.drafts(target.config, drafter)
        # An engine without a drafter is some drafter's baseline, or records features, and only shares its settings.
        is_plain = isinstance(drafter, NoDrafter)
        self._runner = Runner(
            target,
            drafter,
            self._layout,
            pauses=len(drafts) > 1,
            needs_trees=settings.draft == "tree",
            lookup=settings.lookup and not is_plain,
            recycle=settings.recycle and not is_plain,
        )
        formats = settings.drafter_format, settings.drafter_head_format
        if formats != ("bf16", "bf16") and not is_plain:
            drafter._quantize(target, *formats)
        self._launch = (GraphLauncher if self.uses_graphs else Launcher)(self._runner, self.max_batch)
        self._prefill_graphs = None
        # Of a generic target, only the step is checked for capture.
        if isinstance(self._launch, GraphLauncher) and not target.config.why_generic:
            self._prefill_graphs = PrefillGraphs(self._runner, self._launch.capturer, settings.prefill_tokens)
        self._automatic = Automatic(self._launch, drafts) if len(drafts) > 1 else None
        self._hint_tokens, self._hinted_chain = settings.hint_tokens, settings.hinted_chain(target.config, drafter)
        self._overlap = on_gpu if settings.overlap is None else settings.overlap
        self._requests: dict[int, Request] = {}
        self._ids = count()
        self._unread: list[Readback] = []
        self._lock = RLock()
        self._abandoned: list[Output] = []

    @classmethod
    def from_pretrained(
        cls,
        target: str | Path,
        drafter: str | Path | Drafter | None = None,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        max_batch: int = 8,
        max_len: int | None = None,
        *,
        backend: str = "auto",
        fuse_quantization: bool = True,
        fp4_activations: bool | None = None,
        generation_config: str = "ignore",
        method: type[Method] | None = None,
        **settings: Any,
    ) -> "Engine":
        """`target` and `drafter` are hub ids or folders. `settings` are the other fields of `EngineSettings`.

        `method` is your own class, if `drafter` was trained with one.
        """
        engine_settings, config = EngineSettings(max_batch, max_len, **settings), read_target_config(target)
        engine_settings.check_drafter(drafter)
        if isinstance(drafter, str | Path):
            drafter = read_checkpoint(drafter, config, cls=method).new_drafter()
        execution = Execution(fuse_quantization, fp4_activations)
        frontend = Frontend(config, generation_config)
        return cls(load_target(frontend, device, dtype, backend, execution), drafter, engine_settings)

    def generate(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        hints: Sequence[Expected | None] | None = None,
    ) -> list[Output]:
        """The finished outputs, in the order of `prompts`. Every prompt is checked before any is decoded."""
        pairs = list(paired(prompts, params, hints))
        for given, name in ((params, "SamplingParams"), (hints, "hints")):
            if isinstance(given, Sequence) and len(given) > len(pairs):
                raise SpecdecError(f"There are fewer prompts than the {len(given)} {name}: give one each.")
        with self._exclusive():
            listed = [prompt for prompt, _, _ in pairs]
            encoded = {index: naming_prompt(index, self._encode, listed[index]) for index in doubtful_first(listed)}
            outputs: list[Output] = []
            try:
                for index, (_, sampling, hint) in enumerate(pairs):
                    outputs.append(naming_prompt(index, self.add, encoded[index], sampling, hint=hint))
                for output in outputs:
                    while output.finish_reason is None:
                        self.step()
            finally:
                self._abandon(outputs)
        return outputs

    def stream(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        hints: Iterable[Expected | None] | None = None,
    ) -> Iterator[tuple[int, Output]]:
        """Yields (the prompt's index, its output) when an output grows or ends. Takes prompts as slots free up."""
        queue = enumerate(paired(prompts, params, hints))
        running: dict[int, tuple[Output, int]] = {}  # with the number of tokens last yielded
        try:
            while True:
                if (room := self.max_batch - len(running)) >= self._group_size:
                    for index, (prompt, sampling, hint) in islice(queue, room):
                        running[index] = naming_prompt(index, self.add, prompt, sampling, hint=hint), 0
                    if not running:
                        return
                self.step()
                # Judged by length and not by what `step` returned: the caller may step the engine between yields.
                for index, (output, seen) in list(running.items()):
                    if output.finish_reason is not None:
                        del running[index]
                    elif len(output.token_ids) > seen:
                        running[index] = output, len(output.token_ids)
                    else:
                        continue
                    yield index, output
        finally:
            self._abandon(output for output, _ in running.values())

    def add(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        logprobs: int | None = None,
        hint: Expected | None = None,
    ) -> Output:
        """Queue a request. `step` fills the output that is returned.

        With `logprobs`, the output has each token's log-probability, and those of that many likeliest tokens.
        A `hint` is text, or tokens, that the output is expected to hold. It can save time, and changes nothing else.
        """
        most = min(MOST_ALTERNATIVES, self.target.config.vocab_size)
        require(
            logprobs is None or (type(logprobs) is int and 0 <= logprobs <= most),
            f"logprobs is {logprobs!r}: give a number of alternatives from 0 to {most}.",
        )
        params = SamplingParams() if params is None else params
        require(isinstance(params, SamplingParams), "Sampling settings must be a specdec.SamplingParams.")
        frontend = self.target.frontend
        params = frontend.generation.fill(params)  # a checked copy
        encoded = self._encode(prompt)
        length, capacity = len(encoded.token_ids), (self._layout.pages - 1) * self._layout.page_size
        budget = min(int(params.max_tokens), self.max_len - length)
        require(
            length + budget + self._scheduler.width <= capacity,
            f"{length} + {budget} tokens can never fit a cache of {capacity}: lower max_tokens or raise cache_tokens.",
        )
        stop_ids = frozenset([*(params.stop_token_ids or ()), *(() if params.ignore_eos else frontend.eos_token_ids)])
        require(max(stop_ids, default=0) < self.target.config.vocab_size, "A stop token id is outside the vocabulary.")
        if params.stop_strings:
            frontend.require_tokenizer()
        expected = frontend.encode_hint(encoded.hint if hint is None else hint)[: self.max_len]
        text = TextStream(frontend, params.stop_strings, encoded, params.skip_special_tokens)

        with self._exclusive():
            mode = self._mode(params, logprobs, hinted=bool(expected))
            output = Output(next(self._ids), encoded.token_ids, text)
            request = Request(output, params, mode, budget, stop_ids, encoded.tiles, logprobs or 0, hint=expected)
            request.tile_spans = encoded.tile_spans
            if self._shares_prefixes:
                request.page_keys = self._scheduler.prefixes.keys_of(encoded)
            self._requests[output.request_id] = request
            self._scheduler.add(request)
        return output

    def abort(self, output: Output) -> None:
        """End a request and free its slot and pages. A finished one is left as it is."""
        with self._exclusive():
            self._abort(output)

    def step(self) -> list[Output]:
        """Advance every request. Returns the outputs that grew, finished ones included."""
        scheduler, launched = self._scheduler, []
        with self._exclusive():
            with self._on_device():
                decoding, grown = scheduler.next_batch()
                if grown:
                    self._runner.state.extend_pages(grown)
                if decoding:
                    launched.append(self._decode(decoding, Mode.serving({r.mode for r in decoding})))
                launched += self._prefill()
            if self._overlap:
                launched, self._unread = self._unread, launched
            return self._record(launched)

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""
        return bool(self._requests)

    def warm_up(
        self,
        params: SamplingParams | None = None,
        *,
        logprobs: int | None = None,
        hints: bool = False,
        trees: bool = True,
    ) -> None:
        """Capture the graphs of every size for requests like `params` now, and not on first use.

        Without `trees`, the automatic choice captures those only once it expects them to pay.
        """
        params = self.target.frontend.generation.fill(params or SamplingParams())
        with self._exclusive():
            mode = self._mode(params, logprobs, hinted=hints)
            with self._on_device():
                if self._prefill_graphs is not None:
                    self._prefill_graphs.prepare(mode)
                if (draft := self._fixed_draft(mode)) is not None:
                    self._launch.prepare(mode, lambda _: [draft])
                elif self._automatic is not None:
                    self._launch.prepare(mode, self._automatic.drafts_for if trees else lambda _: [NO_DRAFT, CHAIN])

    @property
    def _burst(self) -> int:
        """The most steps that are launched as one."""
        return 1

    @property
    def _group_size(self) -> int:
        """A prefill costs the host the same whatever its size, so `stream` waits for this many free slots."""
        return max(1, self.max_batch // 16)

    def _encode(self, prompt: Prompt) -> EncodedPrompt:
        encoded = self.target.frontend.encode(prompt)
        length = len(encoded.token_ids)
        require(
            length < self.max_len, f"A prompt of {length} tokens leaves no room in max_len {self.max_len}: raise it."
        )
        return encoded

    def _mode(self, params: SamplingParams, logprobs: int | None, *, hinted: bool) -> Mode:
        """The first hint allocates what hints need, so that an engine that gets none pays nothing."""
        runner, hinted = self._runner, hinted and self._hint_tokens != 0
        if hinted and runner.hints is None:
            room = self._layout.window - 1
            require(room, "This engine has no drafter, and so no room for a hint's guesses: give it hint_tokens=15.")
            runner.hints = Hints(runner.state, self._hint_tokens or room)
        return Mode(penalize=params.penalizes, truncate=params.truncates, logprobs=logprobs is not None, hinted=hinted)

    def _fixed_draft(self, mode: Mode) -> Draft | None:
        """None leaves it to the automatic choice."""
        if isinstance(self._runner.drafter, NoDrafter) and not mode.hinted:
            return NO_DRAFT
        if (mode.hinted or self._runner.lookups) and self._drafts == [CHAIN]:
            return self._hinted_chain
        return None if self._automatic else self._drafts[0]

    def _decode(self, requests: list[Request], mode: Mode) -> Readback:
        if (draft := self._fixed_draft(mode)) is None:
            assert self._automatic is not None
            return self._automatic(requests, mode, self._scheduler.paused)
        return Readback(requests, self._launch([request.slot for request in requests], mode, draft))

    def _prefill(self) -> list[Readback]:
        scheduler, runner = self._scheduler, self._runner
        try:
            if not (chunks := scheduler.next_chunks()):
                return []
            if admitted := [chunk.request for chunk in chunks if chunk.is_first]:
                runner.admit(admitted)
            ready = [chunk.request for chunk in chunks if chunk.is_last]
            mode = Mode.serving(request.mode for request in ready)
            first_tokens = (self._prefill_graphs or runner.prefill)(chunks, mode)
            if entries := scheduler.prefixes.entries_for_states([chunk.request for chunk in chunks]):
                runner.save_states(entries)
        except BaseException:  # such as Ctrl-C in a notebook, whose engine is used again
            scheduler.forget_prefixes()
            raise
        return [] if first_tokens is None else [Readback(ready, Step(first_tokens, num_drafts=0))]

    def _record(self, readbacks: list[Readback]) -> list[Output]:
        grown = []
        for readback in readbacks:
            rows, now = readback.wait(), perf_counter()
            for request, row in rows:
                if request.output.finish_reason is None:  # else it ended while this pass was under way
                    request.record(row, readback.step.num_drafts, now)
                    grown.append(request.output)
                    if request.output.finish_reason is not None:
                        self._release(request)
        return grown

    def _abort(self, output: Output) -> None:
        if (request := self._requests.get(output.request_id)) and request.output is output:
            output.finish_reason = "abort"
            self._release(request)

    def _abandon(self, outputs: Iterable[Output]) -> None:
        """Abort them now or, if another thread is in the engine, on the next call."""
        self._abandoned += [output for output in outputs if output.finish_reason is None]
        if self._abandoned:
            with suppress(SpecdecError), self._exclusive():
                pass

    def _release(self, request: Request) -> None:
        self._scheduler.release(request)
        del self._requests[request.output.request_id]

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Refuses a second thread, which would take the first one's results and leave it waiting for good."""
        require(
            self._lock.acquire(blocking=False),
            "Another thread is using this engine: give all the prompts to one call, or guard the engine with a lock.",
        )
        try:
            while self._abandoned:
                self._abort(self._abandoned.pop())
            yield
        finally:
            self._lock.release()

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        self._runner.check_drafter_is_ours()
        device = self.target.device
        with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):
            yield


def check_drafter(drafter: object, target: Target) -> None:
    if not isinstance(drafter, Drafter):
        raise SpecdecError(f"A drafter must be a folder, a hub id or a specdec.Drafter, not {type(drafter).__name__}.")
    require(getattr(drafter, "block_size", 0) >= 1, "The drafter needs a block_size of 1 or more.")
    layers, depth = list(drafter.feature_layers), target.config.layers
    require(
        len(set(layers)) == len(layers) and all(0 <= layer < depth for layer in layers),
        f"The drafter reads target layers {layers}: give distinct ones from 0 to {depth - 1}.",
    )
