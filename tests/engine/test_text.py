"""Printed text and stop strings against transformers, for each kind of tokenizer."""

from itertools import pairwise
from random import Random

import pytest
import torch
from tiny import byte_tokenizer
from tiny_text import END, KINDS, START, frontend_of, save_text_files
from transformers import AddedToken, LlamaConfig, StopStringCriteria

from specdec.engine.text import TextStream

PIECES = ["a", " b", " c", "\n", " ", "é", "€", "😀", "日本", " user", ",", START, "<s>", "<doctag>", "<think>"]
CHAT = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module", params=KINDS)
def frontend(request, tmp_path_factory):
    return frontend_of(save_text_files(tmp_path_factory.mktemp("text"), request.param))


def ids(frontend, text):
    return frontend.tokenize(text, add_special_tokens=False)


def random_text(frontend, random):
    return ids(frontend, "".join(random.choices(PIECES, k=10)))


def random_output(frontend, random):
    """Text cut anywhere, or with any tokens strewn in: stray bytes, end tokens and those that the tokenizer lacks."""
    tokens = random_text(frontend, random)
    for _ in range(random.choice([0, 0, 3])):
        size = frontend.config.vocab_size
        tokens.insert(random.randrange(len(tokens)), random.choice([random.randrange(size), size - 1]))
    return tokens[: random.randint(1, len(tokens))]


def streamed(stream, tokens, random):
    """In groups, as steps give them. No text that was shown is ever taken back."""
    ends = sorted(random.sample(range(len(tokens)), len(tokens) // 2))
    texts = [*(stream.text(tokens[:end], finished=False) for end in ends), stream.text(tokens, finished=True)]
    assert all(later.startswith(earlier) for earlier, later in pairwise(texts))
    return texts[-1]


def theirs(frontend, tokens, skip=True):
    """transformers would also skip a parser's markup, and print an end token that is not marked special."""
    tokenizer = frontend.tokenizer
    hidden = [END, "</s>", *([START, "<s>", "<unk>"] if skip else [])]
    return tokenizer.decode([token for token in tokens if tokenizer.convert_ids_to_tokens(token) not in hidden])


@pytest.mark.parametrize("skip", [True, False])
def test_a_reply_is_its_own_tokens_and_a_completion_continues_its_prompt(frontend, skip):
    random, chat = Random(0), frontend.encode(CHAT)
    for _ in range(150):
        tokens, prompt = random_output(frontend, random), frontend.encode(random.choice(["a", f"b ,{START}"]))
        assert streamed(TextStream(frontend, [], chat, skip), tokens, random) == theirs(frontend, tokens, skip)
        completion = streamed(TextStream(frontend, [], prompt, skip), tokens, random)
        assert theirs(frontend, prompt.token_ids, skip) + completion == theirs(
            frontend, prompt.token_ids + tokens, skip
        )


@pytest.mark.parametrize("prompt", ["a", "a\n", "a 😀"])
def test_a_completion_keeps_its_leading_space(frontend, prompt):
    encoded = frontend.encode(prompt)
    tokens = frontend.encode(f"{prompt} b c").token_ids[len(encoded.token_ids) :]
    assert TextStream(frontend, [], encoded).text(tokens, finished=True) == " b c"
    assert TextStream(frontend, [" b"], encoded).text(tokens, finished=True) == ""


def test_end_tokens_are_never_printed_and_markup_always_is(frontend):
    tokens = ids(frontend, f"Paris is lovely<doctag>{START}{END}</s>")
    assert frontend.decode(tokens) == "Paris is lovely<doctag>"
    assert frontend.decode(tokens, skip_special_tokens=False) == f"Paris is lovely<doctag>{START}"
    plain = [token for token in tokens if token != frontend.tokenizer.convert_tokens_to_ids("<doctag>")]
    assert frontend.decode(plain) == frontend.tokenizer.decode(plain, skip_special_tokens=True)


def test_a_target_that_is_no_parser_prints_no_token_that_is_marked_special(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken("<|user|>", special=True), AddedToken("<think>", special=False)])
    tokenizer.save_pretrained(tmp_path)
    LlamaConfig(vocab_size=len(tokenizer), eos_token_id=None).save_pretrained(tmp_path)
    frontend = frontend_of(tmp_path)
    tokens = ids(frontend, text := "<think>a<|user|>b")
    assert frontend.decode(tokens) == tokenizer.decode(tokens, skip_special_tokens=True) == "<think>ab"
    assert frontend.decode(tokens, skip_special_tokens=False) == text
    assert TextStream(frontend, ["<|user|>"]).text(tokens, finished=True) == "<think>a"


def test_an_output_ends_with_the_first_token_whose_text_holds_a_stop_string(frontend):
    random, stopped = Random(1), 0
    for _ in range(200):
        tokens = random_output(frontend, random)
        stops = ["".join(random.choices(PIECES[:11], k=random.randint(1, 2))) for _ in range(3)]
        texts = [theirs(frontend, tokens[:end]) for end in range(1, len(tokens) + 1)]
        end = next((end for end, text in enumerate(texts, 1) if any(stop in text for stop in stops)), len(tokens))
        cut = min((at for stop in stops if (at := texts[end - 1].find(stop)) >= 0), default=None)
        stream = TextStream(frontend, stops)
        assert streamed(stream, tokens, random) == texts[end - 1][:cut]
        assert (stream.stopped, stream.read) == (cut is not None, end)
        stopped += stream.stopped
    assert 50 < stopped < 150


@pytest.mark.parametrize("stop", ["b c", "\n", START, f"{START} user", f"\n{START}", "<doctag>"])
def test_we_stop_on_the_token_that_transformers_stops_on(frontend, stop):
    random, criterion = Random(2), StopStringCriteria(frontend.tokenizer, [stop])
    prompt = frontend.encode("a")
    for _ in range(15):
        # A hidden token inside a stop string would hide it from transformers, though it is in our printed text.
        text = "".join(random.choices(["a", " b c", "\n", " user", START, "<doctag>"], k=8)) + stop + ","
        tokens = frontend.encode("a," + text).token_ids[len(prompt.token_ids) :]
        end = next(end for end in range(1, len(tokens) + 1) if criterion(torch.tensor([tokens[:end]]), None))
        stream = TextStream(frontend, [stop], prompt)
        assert streamed(stream, tokens, random) == ("," + text).partition(stop)[0].replace(START, "")
        assert (stream.stopped, stream.read) == (True, end)
