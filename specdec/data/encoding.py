"""Turns samples into tokens and tiles in worker processes, ahead of the engine that waits for them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from specdec.data.bad_rows import bad_row_error
from specdec.data.samples import Sample
from specdec.errors import SpecdecError
from specdec.targets.frontend import EncodedPrompt, Frontend, Tiles, stored_channels

log = logging.getLogger(__name__)

MESSAGES_AHEAD_PER_WORKER = 4
TEXTS_PER_MESSAGE = 64  # a message between processes costs about as much as encoding one text


@dataclass
class Encoder(Dataset):
    samples: Sequence[Sample]
    frontend: Frontend
    max_len: int
    hints: bool

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[EncodedPrompt, Tiles | None] | str:
        """The prompt, or why there is none. Its tiles go beside it, since the loader pins nothing in a dataclass."""
        try:
            encoded = self.frontend.encode(self.samples[index].prompt())
        except SpecdecError as error:
            return str(error)
        if len(encoded.token_ids) >= self.max_len:
            return f"its {len(encoded.token_ids)} tokens leave no room in engine.max_len={self.max_len}."
        hint = self.frontend.encode_hint(self.samples[index].hint() if self.hints else "")
        tiles = stored_channels(encoded.tiles) if isinstance(encoded.tiles, Tensor) else encoded.tiles
        return replace(encoded, tiles=None, hint=tuple(hint)), tiles


def encode_samples(
    samples: Sequence[Sample],
    frontend: Frontend,
    max_len: int,
    workers: int = 0,
    *,
    pin: bool = False,
    hints: bool = False,
    skip: bool = True,
) -> Iterator[tuple[Sample, EncodedPrompt]]:
    """In order. With `skip`, one that cannot be encoded is named and left out, so a bad page costs no long run."""
    workers = min(workers, len(samples) - 1) if samples else 0
    loader = DataLoader(
        Encoder(samples, frontend, max_len, hints),
        batch_size=1 if frontend.config.reads_images else TEXTS_PER_MESSAGE,
        collate_fn=list,
        num_workers=workers,
        prefetch_factor=MESSAGES_AHEAD_PER_WORKER if workers else None,
        pin_memory=pin,
    )
    skipped = 0
    for sample, result in zip(samples, chain.from_iterable(loader), strict=True):
        if isinstance(result, str):
            if not skip:
                raise bad_row_error(f"{sample.name}: {result}")
            log.warning("Skipped %s: %s", sample.name, result)
            skipped += 1
        else:
            prompt, tiles = result
            yield sample, replace(prompt, tiles=tiles.expand(-1, 3, -1, -1) if isinstance(tiles, Tensor) else tiles)
    if skipped:
        log.warning("Skipped %d of %d prompts.", skipped, len(samples))
