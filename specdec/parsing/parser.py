"""Feeds pages to the engine, stops those that loop, and puts their retries into the same batch."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace

from PIL.Image import Image

from specdec.data.documents import PageSample
from specdec.data.samples import Sample
from specdec.engine.engine import Engine
from specdec.engine.output import Output
from specdec.errors import SpecdecError, require
from specdec.parsing.doctags import on_whole_page
from specdec.parsing.documents import text_layer_of
from specdec.parsing.pages import FIRST_VIEW, Attempts, ParsedPage
from specdec.parsing.views import RETRIES, WHOLE_PAGE, Region, count_edges, is_all_the_print, room_if_nearly_blank
from specdec.sampling.params import SamplingParams
from specdec.targets.frontend import EncodedPrompt

log = logging.getLogger(__name__)

TOKENS_BETWEEN_CHECKS = 256
RETRY_THREADS = 4  # rendering and tiling a page takes as long as dozens of steps on a GPU

Prompts = list[tuple[Region, EncodedPrompt]]


@dataclass(frozen=True, kw_only=True)
class Shown(PageSample):
    """A page with another image in its prompt."""

    picture: Image

    def image(self) -> Image:
        return self.picture


@dataclass
class Reading:
    """What the parser has written so far for a view of a page."""

    view: str
    texts: list[tuple[Region, str]]
    tokens: int
    finish_reasons: list[str | None]


@dataclass(eq=False)
class Page:
    sample: PageSample
    untried: deque[str]  # the retries that are left
    hint: Sequence[int] = ()
    view: str = FIRST_VIEW
    attempts: Attempts | None = None  # from the first check, which reads the text layer
    outputs: list[tuple[Region, Output]] = field(default_factory=list)  # a request for each region of the view
    checked_tokens: int = 0
    check: Future[tuple[Attempts, bool]] | None = None  # while a worker is at it

    @property
    def tokens(self) -> int:
        return sum(len(output.token_ids) for _, output in self.outputs)

    @property
    def is_decoded(self) -> bool:
        return all(output.finish_reason for _, output in self.outputs)

    def reading(self) -> Reading:
        texts = [(region, output.text) for region, output in self.outputs]
        return Reading(self.view, texts, self.tokens, [output.finish_reason for _, output in self.outputs])


class Parser:
    def __init__(
        self, engine: Engine, params: SamplingParams, retries: Sequence[str], min_f1: float, workers: Executor
    ) -> None:
        self.engine, self.params, self.retries, self.min_f1, self.workers = engine, params, retries, min_f1, workers
        self.decoding: list[Page] = []
        self.preparing: dict[Future[Prompts], Page] = {}

    def parse(
        self, samples: Sequence[PageSample], encoded: Iterable[tuple[Sample, EncodedPrompt]]
    ) -> Iterator[ParsedPage]:
        """Each of the samples as it ends. `encoded` has them in order, but for those that cannot be encoded."""
        waiting = with_gaps(samples, encoded)
        with ThreadPoolExecutor(RETRY_THREADS) as threads:
            while True:
                failed = self.start_retries()
                while len(self.decoding) + len(self.preparing) + len(failed) < self.engine.max_batch:
                    if (found := next(waiting, None)) is None:
                        break
                    if (unseen := self.start_page(*found)) is not None:
                        failed.append(unseen)
                if not (self.decoding or self.preparing or failed):
                    return
                for page in failed + self.step():
                    attempts = page.attempts or Attempts(text_layer_of(page.sample), self.min_f1)
                    if attempts.trusted or not page.untried:
                        yield attempts.result(page.sample.id, page.sample.name)
                    else:
                        page.view = page.untried.popleft()
                        self.preparing[threads.submit(self.prompts_of, page)] = page
                self.wait_if_idle()

    def start_page(self, sample: PageSample, prompt: EncodedPrompt | None) -> Page | None:
        """Returns the page if it has no prompt to start with."""
        if prompt is None:
            return Page(sample, deque())
        self.start(Page(sample, deque(self.retries), prompt.hint), [(WHOLE_PAGE, prompt)])
        return None

    def start_retries(self) -> list[Page]:
        """Those whose prompts are ready. Returns the pages whose prompts could not be made."""
        failed = []
        for future in [future for future in self.preparing if future.done()]:
            page = self.preparing.pop(future)
            try:
                prompts = future.result()
            except SpecdecError as error:
                log.warning("%s cannot be tried %s: %s", page.sample.name, page.view, error)
                failed.append(page)
            else:
                self.start(page, prompts)
        return failed

    def start(self, page: Page, prompts: Prompts) -> None:
        params = self.params.for_request(int(page.sample.id, 16) + (len(page.attempts.made) if page.attempts else 0))
        page.outputs = [(region, self.engine.add(prompt, params)) for region, prompt in prompts]
        page.checked_tokens = 0
        self.decoding.append(page)

    def prompts_of(self, page: Page) -> Prompts:
        """For its next view. This runs in a thread, beside the engine."""
        prompts = []
        for view in RETRIES[page.view](page.sample.image()):
            prompt = self.engine.target.frontend.encode(Shown(**vars(page.sample), picture=view.image).prompt())
            require(len(prompt.token_ids) < self.engine.max_len, "it leaves no room in engine.max_len.")
            prompts.append((view.region, replace(prompt, hint=page.hint)))
        return prompts

    def step(self) -> list[Page]:
        """Returns the pages whose attempt has ended."""
        self.engine.step()
        ended = [page for page in self.decoding if self.has_ended(page)]
        for page in ended:
            self.decoding.remove(page)
            for _, output in page.outputs:
                self.engine.abort(output)
        return ended

    def has_ended(self, page: Page) -> bool:
        """It is checked every so many tokens, and at the end. Decoding does not wait for the answer."""
        if page.check is None and (page.is_decoded or page.tokens >= page.checked_tokens + TOKENS_BETWEEN_CHECKS):
            page.checked_tokens = page.tokens
            page.check = self.workers.submit(check_page, page.sample, page.attempts, page.reading(), self.min_f1)
        if page.check is None or not page.check.done():
            return False
        (page.attempts, has_ended), page.check = page.check.result(), None
        return has_ended

    def wait_if_idle(self) -> None:
        checks = [page.check for page in self.decoding if page.check and page.is_decoded]
        if len(checks) == len(self.decoding):
            pending: list[Future] = [*checks, *self.preparing]
            wait(pending, return_when=FIRST_COMPLETED)


def check_page(sample: PageSample, attempts: Attempts | None, reading: Reading, min_f1: float) -> tuple[Attempts, bool]:
    """Whether the reading has ended or loops. The attempts then come back with it as their last."""
    attempts = attempts or no_attempts(sample, min_f1)
    loops = any(attempts.loops(text) for _, text in reading.texts)
    if has_ended := loops or all(reading.finish_reasons):
        text = "\n\n".join(on_whole_page(text, region) for region, text in reading.texts)
        fault = "loop" if loops else "length" if "length" in reading.finish_reasons else None
        attempts.add(reading.view, text, reading.tokens, fault)
    return attempts, has_ended


def no_attempts(sample: PageSample, min_f1: float) -> Attempts:
    """Given an empty page, a parser may write an article. A short text layer tells only if nothing else is printed."""
    attempts = Attempts(text_layer_of(sample), min_f1)
    if not attempts.can_compare:
        with suppress(SpecdecError):  # the file has gone since the parser saw it
            edges = count_edges(sample.image())
            attempts.room = room_if_nearly_blank(edges)
            attempts.can_compare = bool(attempts.on_page) and is_all_the_print(attempts.text_layer, edges)
    return attempts


def with_gaps(
    samples: Sequence[PageSample], encoded: Iterable[tuple[Sample, EncodedPrompt]]
) -> Iterator[tuple[PageSample, EncodedPrompt | None]]:
    """Every sample, with None for the prompt that `encoded` left out."""
    left = deque(samples)
    for sample, prompt in encoded:
        while left[0] is not sample:
            yield left.popleft(), None
        yield left.popleft(), prompt
    yield from ((sample, None) for sample in left)
