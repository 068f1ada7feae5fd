"""Rules that a checkpoint sets on its next token, as transformers' logits processors apply them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.ops.batch import Window, lineage
from specdec.ops.precision import widen

NO_TOKEN = -1


@dataclass(frozen=True)
class Rules:
    """Limits and biases on the next token, which hold for every request."""

    biases: tuple[tuple[tuple[int, ...], float], ...] = ()  # on each phrase's last token; -inf forbids the phrase
    not_first: tuple[int, ...] = ()  # tokens that no output begins with
    ends: tuple[int, ...] = ()  # end tokens, forbidden until min_new_tokens and min_length are reached
    min_new_tokens: int = 0
    min_length: int = 0  # with the prompt
    no_repeat_ngram_size: int = 0


class RuleTables:
    """Rules on the device. Applying them has fixed shapes and no host reads, so a CUDA graph can hold it."""

    def __init__(self, rules: Rules, vocab_size: int, device: torch.device) -> None:
        self.rules = rules
        phrases = [(tokens, bias) for tokens, bias in rules.biases if len(tokens) > 1]
        self.reads_tokens = bool(phrases or rules.no_repeat_ngram_size)
        longest = max((len(tokens) for tokens, _ in phrases), default=1)
        always, first_token, too_short = biases = torch.zeros(3, vocab_size)
        for tokens, bias in rules.biases:
            if len(tokens) == 1:
                always[tokens[0]] += bias
        first_token[list(rules.not_first)], too_short[list(rules.ends)] = -math.inf, -math.inf
        self.bias, self.first_token_bias, self.too_short_bias = biases.to(device)
        with device:
            backwards = [[*reversed(tokens), *[NO_TOKEN] * (longest - len(tokens))] for tokens, _ in phrases]
            self.phrases = torch.tensor(backwards, dtype=torch.int64).view(len(phrases), longest)
            self.phrase_biases = torch.tensor([bias for _, bias in phrases])

    def in_window(self, logits: Tensor, window: Window, tokens: Tensor, prompt_lengths: Tensor) -> Tensor:
        """logits: [R * T, V]; tokens: [slots, L], every slot's sequence up to its window; prompt_lengths: [slots]."""
        lengths = window.draws.indices[:, None]
        backwards = sequences_backwards(window, tokens) if self.reads_tokens else None
        return self.apply(logits, lengths, lengths - prompt_lengths[window.draws.slots, None], backwards)

    def along(self, logits: Tensor, sequence: list[int], first: int, prompt_length: int) -> Tensor:
        """Row i of logits [N, V] follows sequence[: first + i]."""
        with logits.device:
            lengths, tokens = first + torch.arange(len(logits))[:, None], torch.tensor(sequence)
            wanted = lengths - 1 - torch.arange(len(sequence))
        backwards = tokens[wanted.clamp(min=0)].masked_fill(wanted < 0, NO_TOKEN) if self.reads_tokens else None
        return self.apply(logits, lengths, lengths - prompt_length, backwards)

    def apply(self, logits: Tensor, lengths: Tensor, generated: Tensor, backwards: Tensor | None) -> Tensor:
        """Each row of logits [N, V] follows a sequence of lengths [N, 1] tokens, of which generated [N, 1] are output.

        backwards: [N, L], each sequence from its last token to its first, if a rule reads tokens.
        """
        rules = self.rules
        logits = widen(logits) + self.bias
        if rules.not_first:
            logits += torch.where(generated == 0, self.first_token_bias, 0)
        if rules.min_new_tokens or rules.min_length:
            too_short = (generated < rules.min_new_tokens) | (lengths < rules.min_length)
            logits += torch.where(too_short, self.too_short_bias, 0)
        if backwards is not None and len(self.phrases):
            self.bias_phrases(logits, backwards)
        if backwards is not None and rules.no_repeat_ngram_size:
            self.forbid_repeats(logits, backwards)
        return logits

    def bias_phrases(self, logits: Tensor, backwards: Tensor) -> None:
        last, before = self.phrases[:, 0], self.phrases[:, 1 : 1 + backwards.shape[1]]
        follows = ((before == backwards[:, None, : before.shape[1]]) | (before == NO_TOKEN)).all(dim=2)  # [N, phrases]
        logits.index_add_(1, last, torch.where(follows, self.phrase_biases, 0).to(logits.dtype))

    def forbid_repeats(self, logits: Tensor, backwards: Tensor) -> None:
        """A token is forbidden if it once came after the n - 1 tokens that the sequence ends with."""
        size = self.rules.no_repeat_ngram_size
        if (starts := backwards.shape[1] - size + 1) <= 0:
            return
        forbidden = backwards[:, size - 1 :] != NO_TOKEN  # [N, starts], where a whole n-gram ends
        for back in range(1, size):
            forbidden &= backwards[:, back : back + starts] == backwards[:, back - 1, None]
        penalties = torch.zeros_like(forbidden, dtype=logits.dtype).masked_fill_(forbidden, -math.inf)
        logits.scatter_add_(1, backwards[:, :starts].clamp(min=0), penalties)


def sequences_backwards(window: Window, tokens: Tensor) -> Tensor:
    """[R * T, L] for each place in the window: its token, the drafts that lead to it, and so on back to the first."""
    batch, (rows, width), length = window.batch, window.tokens.shape, tokens.shape[1]
    indices, at = batch.indices.view(rows, width), torch.arange(length, device=tokens.device)
    wanted = indices[..., None] - at  # [R, T, L] indices in the sequence
    history = tokens[batch.slots, None].expand(-1, width, -1).gather(2, wanted.clamp(0, length - 1))
    backwards = torch.nn.functional.pad(history.masked_fill(wanted < 0, NO_TOKEN), (0, 1))
    steps_back = indices[:, :, None] - indices[:, None]  # [R, T, T]
    leads_here = steps_back >= 0
    if batch.ancestors is not None:
        leads_here &= lineage(batch.ancestors)
    # The other drafts land in the column that was added.
    backwards.scatter_(2, torch.where(leads_here, steps_back, length), window.tokens[:, None].expand(-1, width, -1))
    return backwards[..., :length].flatten(0, 1)
