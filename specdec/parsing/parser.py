"""Feeds pages to the engine, stops those that loop, and puts their retries into the same batch."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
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
from specdec.parsing.views import RETRIES, WHOLE_PAGE, Region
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
class Part:
    """A request for a page, or for a region of it."""

    region: Region
    output: Output
    checked_tokens: int = 0


@dataclass(eq=False)
class Page:
    sample: PageSample
    attempts: Attempts
    untried: deque[str]  # the retries that are left
    hint: Sequence[int] = ()
    view: str = FIRST_VIEW
    parts: list[Part] = field(default_factory=list)


class Parser:
    def __init__(self, engine: Engine, params: SamplingParams, retries: Sequence[str], min_f1: float) -> None:
        self.engine, self.params, self.retries, self.min_f1 = engine, params, retries, min_f1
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
                    if page.attempts.trusted or not page.untried:
                        yield page.attempts.result(page.sample.id, page.sample.name)
                    else:
                        page.view = page.untried.popleft()
                        self.preparing[threads.submit(self.prompts_of, page)] = page
                if not self.decoding:
                    wait(self.preparing, return_when=FIRST_COMPLETED)

    def start_page(self, sample: PageSample, prompt: EncodedPrompt | None) -> Page | None:
        """Returns the page if it has no prompt to start with."""
        attempts = Attempts(text_layer_of(sample), self.min_f1)
        if prompt is None:
            return Page(sample, attempts, deque())
        self.start(Page(sample, attempts, deque(self.retries), prompt.hint), [(WHOLE_PAGE, prompt)])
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
        params = self.params.for_request(int(page.sample.id, 16) + len(page.attempts.made))
        page.parts = [Part(region, self.engine.add(prompt, params)) for region, prompt in prompts]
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
        ended = []
        for page in list(self.decoding):
            loops = any(self.loops(page, part) for part in page.parts)
            if loops or all(part.output.finish_reason for part in page.parts):
                self.end(page, loops)
                ended.append(page)
        return ended

    def loops(self, page: Page, part: Part) -> bool:
        """It looks every so many tokens, and at the end."""
        unchecked = len(part.output.token_ids) - part.checked_tokens
        if unchecked < (1 if part.output.finish_reason else TOKENS_BETWEEN_CHECKS):
            return False
        part.checked_tokens += unchecked
        return page.attempts.loops(part.output.text)

    def end(self, page: Page, loops: bool) -> None:
        self.decoding.remove(page)
        outputs = [part.output for part in page.parts]
        for output in outputs:
            self.engine.abort(output)
        is_cut = any(output.finish_reason == "length" for output in outputs)
        text = "\n\n".join(on_whole_page(part.output.text, part.region) for part in page.parts)
        tokens = sum(len(output.token_ids) for output in outputs)
        page.attempts.add(page.view, text, tokens, "loop" if loops else "length" if is_cut else None)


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
