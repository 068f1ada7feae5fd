"""data=self: the target writes its own prompts, sampled from the start of a user's turn as in Magpie."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, tee
from math import ceil
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any

from specdec.data.filters import WORD, SeenPrompts, repeats_itself
from specdec.data.samples import digest
from specdec.data.topics import DEFAULT_TOPICS, Steering, read_topics
from specdec.data.user_turn import UserTurn
from specdec.engine.bulk import BulkEngine
from specdec.engine.engine import Engine
from specdec.engine.output import Output
from specdec.errors import SpecdecError, require
from specdec.hardware import release_memory
from specdec.jobs.settings import Settings
from specdec.progress import progress_bar
from specdec.sampling.params import SamplingParams
from specdec.storage.files import check_version, first_difference, read_json, write_json, writing
from specdec.storage.hub import fingerprint
from specdec.targets.frontend import Frontend
from specdec.targets.target import Target

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
DEFAULT_COUNT = {"cpu": 500, "cuda": 20_000}
MOST_DROPPED_IN_A_ROW = 200
MOST_TRIES_PER_PROMPT = 5
TOKENIZED_AT_ONCE = 512


def self_file(settings: Settings) -> Path:
    return Path(settings.data.self_file or Path(settings.out, "self_prompts.jsonl")).expanduser()


class PromptFile:
    """An ordinary prompt file that grows a row at a time. What it was made with stands in a file beside it."""

    def __init__(self, path: Path, made_with: dict[str, Any], overwrite: bool) -> None:
        """Only reads."""
        self.path, self.made_with = path, made_with
        self.record = path.with_name(f"{path.name}.settings")
        self.count: int | None = None  # that it is meant to reach
        self.prompts: list[str] = []
        self.tries = self.size = 0  # the size is in bytes, of the rows that were read
        self.lacks_line_end = False
        if not path.exists():
            return
        difference: str | None = f"settings that {self.record.name} no longer holds"
        if self.record.exists():
            check_version(record := read_json(self.record), FORMAT_VERSION, self.record)
            if not (difference := first_difference(record.get("made_with"), made_with)):
                self.count = record.get("count")
                self.read()
        advice = "read it as it is with data.path=, or choose another out=, or overwrite=true."
        require(overwrite or not difference, f"{path} was made with {difference}: {advice}")

    def read(self) -> None:
        """A user may have edited it, and added rows that have only a prompt."""
        try:
            lines = self.path.read_bytes().splitlines(keepends=True)
        except OSError as error:
            raise SpecdecError(f"{self.path} cannot be read ({error.strerror}): mend that.") from None
        for number, line in enumerate(lines, 1):
            is_ended = line.endswith((b"\n", b"\r"))
            try:
                if line.strip():
                    self.note(json.loads(line))
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                is_half_a_row = not is_ended and isinstance(error, json.JSONDecodeError | UnicodeDecodeError)
                require(is_half_a_row, f"{self.path}:{number} is damaged: delete that line, or the file.")
                return  # a kill left it
            self.size += len(line)
            self.lacks_line_end = not is_ended

    def note(self, row: dict[str, Any]) -> None:
        self.prompts.append(row["prompt"].strip())
        self.tries = max(self.tries, int(row.get("try", -1)) + 1)

    @property
    def rows(self) -> int:
        return len(self.prompts)

    def begin(self, count: int) -> None:
        """Drops half a line that a kill left, or the rows of other settings."""
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self.size:
                self.path.unlink(missing_ok=True)
            write_json(self.record, {"format_version": FORMAT_VERSION, "made_with": self.made_with, "count": count})
            with self.path.open("ab") as file:
                file.truncate(self.size)
                file.write(b"\n" if self.lacks_line_end else b"")

    @contextmanager
    def appending(self) -> Iterator[Callable[[dict[str, Any]], None]]:
        """Yields `append(row)`. A kill loses the few rows in the buffer, which are made again."""
        with writing(self.path), self.path.open("a") as file:

            def append(row: dict[str, Any]) -> None:
                file.write(f"{json.dumps(row)}\n")
                self.note(row)

            yield append


class SelfPrompts:
    """Each try has a number, from which its steering and its seed follow. Tries are judged in that order, so the file
    depends on neither the batch size nor an interruption, rounding aside.
    """

    def __init__(self, settings: Settings, frontend: Frontend, context_limit: int, device_type: str) -> None:
        """Checks all that needs no weights."""
        data = settings.data
        self.settings, self.frontend, self.limit, self.path = settings, frontend, context_limit, self_file(settings)
        require(self.path.suffix == ".jsonl", f"data.self_file is {self.path}: give a name that ends in .jsonl.")
        config = frontend.config
        require(
            not config.image_family or config.image_family.processor_is_optional,
            f"{config.name} is made for images, and cannot write its own: give data.path= a folder of PDFs or images.",
        )
        self.turn = UserTurn(frontend, data.chat_template_kwargs)
        self.topics = read_topics(data.topics or DEFAULT_TOPICS)
        self.params = {name: self.sampling_params(name) for name in self.topics.topics}
        self.frame = self.length_of("?")  # the tokens that the template puts around a prompt
        lengths = list(zip(map(len, self.begun(self.topics.longest())), self.topics.longest(), strict=True))
        for length, steering in lengths:
            fault = f"The topic {steering.topic} begins with {length} tokens, and the context is {context_limit}"
            require(length < context_limit, f"{fault}: raise engine.max_len, or shorten it.")
        self.max_len = min(context_limit, max(length + steering.max_tokens for length, steering in lengths))
        own = {"self_seed": data.self_seed, "topics": data.topics and digest(self.topics.model_dump())}
        self.made_with = {"target_fingerprint": fingerprint(settings.target.path), "data": own}
        stored = self.stored().count
        self.count = data.self_prompts or stored or DEFAULT_COUNT[device_type]

    def stored(self) -> PromptFile:
        return PromptFile(self.path, self.made_with, self.settings.overwrite)

    def sampling_params(self, name: str) -> SamplingParams:
        """Stop strings cost the host a decoding for each token, so `until` stops the engine only as one token."""
        topic, ids = self.topics.topics[name], self.turn.end_ids
        if topic.until:
            texts = (before + topic.until for before in ("", " ", ".", ")"))  # a token may hold what comes before it
            spellings = (self.frontend.tokenize(text, add_special_tokens=False) for text in texts)
            ids = ids + [tokens[0] for tokens in spellings if len(tokens) == 1]
        return SamplingParams(
            topic.max_tokens,
            self.topics.temperature,
            self.topics.top_p,
            seed=self.settings.data.self_seed,
            stop=self.turn.end_words,
            stop_token_ids=ids,
        )

    def begun(self, steerings: Iterator[Steering]) -> Iterator[list[int]]:
        """The tokens from which the target goes on. A tokenizer spreads a batch over the host's cores."""
        while texts := [self.turn.begun(each.system, each.opening) for each in islice(steerings, TOKENIZED_AT_ONCE)]:
            yield from self.frontend.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids

    def length_of(self, prompt: str) -> int:
        variables = self.settings.data.chat_template_kwargs
        return len(self.frontend.encode_chat([{"role": "user", "content": prompt}], **variables).token_ids)

    def complete(self, load_target: Callable[[], Target]) -> None:
        """Writes what the file lacks. The weights load only if it lacks something."""
        file = self.stored()
        if file.rows < max(self.count, file.count or 0):
            file.begin(self.count)
        if (missing := self.count - file.rows) > 0:
            batch = min(self.settings.regenerate.max_batch, missing)
            plain = replace(self.settings.engine, draft="chain", tree_nodes=None, hint_tokens=None)
            target = load_target()
            self.write(file, BulkEngine(target, None, replace(plain, max_batch=batch, max_len=self.max_len)))
            release_memory(target.device)  # the next engine sizes its cache by the memory that is free

    def write(self, file: PromptFile, engine: Engine) -> None:
        tally, seen = Counter[str](), SeenPrompts(file.prompts)
        in_a_row, tokens, start = 0, 0, perf_counter()
        with file.appending() as append, progress_bar("Writing prompts", self.count, file.rows) as advance:
            for number, steering, output in self.tries(engine, file):
                prompt, verdict = self.judged(steering, output, seen)
                tally[verdict] += 1
                in_a_row, tokens = 0 if verdict == "kept" else in_a_row + 1, tokens + len(output.token_ids)
                if verdict == "kept":
                    seen.add(prompt)
                    append({"prompt": prompt, "topic": steering.topic, "try": number})
                    advance(f"{tokens / (perf_counter() - start):,.0f} tokens/s")
                if file.rows == self.count:
                    break
                most = MOST_TRIES_PER_PROMPT * self.count + MOST_DROPPED_IN_A_ROW
                if in_a_row == MOST_DROPPED_IN_A_ROW or number >= most:
                    raise SpecdecError(
                        f"The target wrote only {file.rows} of {self.count} prompts in {number + 1} tries "
                        f"({dropped(tally)}): lower data.self_prompts, or give other data.topics or data.path."
                    )
        seconds = perf_counter() - start
        log.info(
            "%s: wrote %d prompts in %.0f s, %d tokens; %s", file.path, tally["kept"], seconds, tokens, dropped(tally)
        )

    def tries(self, engine: Engine, file: PromptFile) -> Iterator[tuple[int, Steering, Output]]:
        """In order, and in rounds of as many as should be enough, so that little is decoded in vain at the end."""
        first = file.tries
        while True:
            per_prompt = min(MOST_TRIES_PER_PROMPT, (first + 1) / (file.rows + 1))
            numbers = range(first, first + ceil(1.1 * per_prompt * (self.count - file.rows)) + 4)
            yield from self.decoded(engine, numbers)
            first = numbers.stop

    def decoded(self, engine: Engine, numbers: range) -> Iterator[tuple[int, Steering, Output]]:
        seed = self.settings.data.self_seed
        drawn = tee(((number, self.topics.draw(Random(f"{seed} {number}"))) for number in numbers), 3)
        # The longest opening in letters need not be the longest in tokens. One that leaves no room ends as cut off.
        prompts = (ids[: self.max_len - 1] for ids in self.begun(steering for _, steering in drawn[0]))
        params = (self.params[steering.topic].for_request(number) for number, steering in drawn[1])
        finished: dict[int, Output] = {}
        due = 0
        for index, output in engine.stream(prompts, params):
            if output.finish_reason is not None:
                finished[index] = output
                while due in finished:
                    yield *next(drawn[2]), finished.pop(due)
                    due += 1

    def judged(self, steering: Steering, output: Output, seen: SeenPrompts) -> tuple[str, str]:
        """The prompt, and `kept` or why it is dropped."""
        own, end, _ = output.text.partition(steering.until) if steering.until else (output.text, "", "")
        prompt = ((steering.opening + own + end).rstrip() + steering.ending).strip()
        if not WORD.search(own) or repeats_itself(own):
            return prompt, "junk"
        # A line that ends in a colon announces more.
        is_unfinished = (own + end).rstrip().endswith(":") if end else output.finish_reason != "stop"
        may_not_fit = self.frame + len(prompt.encode()) >= self.limit
        if is_unfinished or (may_not_fit and self.length_of(prompt) >= self.limit):
            return prompt, "cut off"
        return prompt, "duplicate" if prompt in seen else "kept"


def dropped(tally: Counter[str]) -> str:
    return f"dropped {tally['duplicate']} duplicates, {tally['cut off']} cut off and {tally['junk']} empty or looping"
