"""The sample outputs, packed for the page's script."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, zip_longest
from typing import Any

from specdec.errors import SpecdecError
from specdec.report.formats import Response
from specdec.report.page_images import PageImages, most_wanted
from specdec.report.pieces import Speller
from specdec.report.runs import Run
from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend


def pack_outputs(
    runs: Sequence[Run], most: int, most_tokens: int, images: PageImages, target: str | None
) -> tuple[dict[str, Any], list[str]]:
    """The data, in which a token or a prompt is an index into one list; and notices of what could not be found."""
    results = {run.name: run.evaluation for run in runs if run.evaluation and run.evaluation.outputs and most}
    shown = {name: choose(result.outputs, most, most_tokens // len(results)) for name, result in results.items()}
    pictured = {id(response): images.add(response) for response in unique(most_wanted(list(shown.values())))}
    notices = [f"{len(images.faults)} pages have no image. {images.faults[0]}"] if images.faults else []

    prompts: dict[str | None, int] = {}
    load, tokens, packed = cache(load_speller), Tokens(), []
    for name, result in results.items():
        if unspelled := [response for response in shown[name] if response.pieces is None]:
            try:
                spell(unspelled, load(target or result.target))
            except SpecdecError as error:
                notices.append(f"{name} shows token ids, for want of a tokenizer (target.path= gives one). {error}")
        outputs = [pack(response, tokens, prompts) | pictured.get(id(response), {}) for response in shown[name]]
        has_trees = result.draft == "tree" or result.lookup
        run = {"name": name, "block": result.block_size, "tree": has_trees, "total": len(result.outputs)}
        packed.append(run | {"outputs": outputs})
    return {"runs": packed, "tokens": list(tokens), "prompts": list(prompts), "images": images.urls}, notices


def choose(responses: list[Response], most: int, most_tokens: int) -> list[Response]:
    """Those that head each of the page's orders, in the order of evaluation.

    The first ones get two turns. They are a fair draw, since the prompts were shuffled, and other runs have them too.
    """
    ranks: list[Callable[[Response], float]] = [
        lambda response: response.acceptance_length or math.inf,
        lambda response: -(response.acceptance_length or 0),
        lambda response: response.refused_ids.count(None) - len(response.refused_ids),
    ]
    worst, best, missed = (sorted(responses, key=lambda own: (own.loop, rank(own))) for rank in ranks)
    with_loops = [min(responses, key=rank) for rank in ranks]
    turns = zip_longest(worst, responses[::2], best, missed, responses[1::2], with_loops)
    wanted = unique([response for turn in turns for response in turn if response is not None])[:most]
    before = accumulate((len(response.token_ids) for response in wanted), initial=0)
    kept = {id(response) for response, tokens in zip(wanted, before) if tokens <= most_tokens}
    return [response for response in responses if id(response) in kept]


class Tokens(dict[tuple[int, str], int]):
    def number(self, token: int, piece: str | None) -> int:
        return self.setdefault((token, f"[{token}]" if piece is None else piece), len(self))


def unique(responses: list[Response]) -> list[Response]:
    return list({id(response): response for response in responses}.values())


def load_speller(target: str) -> Speller:
    frontend = Frontend(read_target_config(target))
    frontend.require_tokenizer()
    return Speller(frontend.tokenizer)


def spell(responses: list[Response], speller: Speller) -> None:
    for response in responses:
        response.pieces = speller.pieces(response.token_ids)
        response.refused_pieces = speller.refused_pieces(response.refused_ids)


def pack(response: Response, tokens: Tokens, prompts: dict[str | None, int]) -> dict[str, Any]:
    pieces: Sequence[str | None] = response.pieces or [None] * len(response.token_ids)
    refused = zip(response.refused_ids, response.refused_pieces or [None] * len(response.refused_ids))
    return {
        "name": response.name,
        "loop": response.loop,
        "finish": response.finish_reason,
        "prompt": prompts.setdefault(response.prompt, len(prompts)),
        "tokens": [tokens.number(token, piece) for token, piece in zip(response.token_ids, pieces)],
        "lengths": response.step_lengths,
        "refused": [-1 if token is None else tokens.number(token, piece) for token, piece in refused],
    }
