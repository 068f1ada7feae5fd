"""Tiny seeded targets and drafters, written by the libraries that define their formats."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from specdec import Drafter, Proposal
from specdec.ops.pick.noise import gumbel

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 256 to 258, after the bytes; the last is EOS
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 8, "selector_top_k": 4}
SCALES = ("input_embedding_scale", "output_multiplier", "final_logit_softcapping")


def save_target(folder, family="llama", tokenizer=False, *, seed=0, **config_overrides):
    """3 layers and 64 tokens with no EOS, or with a tokenizer 272 tokens, of which the last 13 are unused."""
    settings = SIZES | {"num_hidden_layers": 3, "max_position_embeddings": 512, "tie_word_embeddings": False}
    settings |= {"vocab_size": 272 if tokenizer else 64, "eos_token_id": 258 if tokenizer else None}
    config = AutoConfig.for_model(family, **settings | {"bos_token_id": None} | config_overrides)
    randomized(lambda: AutoModelForCausalLM.from_config(config), seed).save_pretrained(folder)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return Path(folder)


def save_drafter(folder, target_folder, kind="dflash", *, seed=1, **overrides):
    """2 layers and blocks of 4. An override goes into `dflash_config` if it belongs there."""
    from dflash.model import DFlash2DraftModel, DFlashDraftModel

    model_class = {"dflash": DFlashDraftModel, "dflash2": DFlash2DraftModel}[kind]
    target = json.loads((Path(target_folder) / "config.json").read_text())
    target = target.get("text_config", target)
    layers = target["num_hidden_layers"]
    own = {"block_size": 4, "mask_token_id": target["vocab_size"] - 1, "target_layer_ids": sorted({0, layers - 1})}
    own |= DFLASH2 if kind == "dflash2" else {}
    own |= {key: overrides.pop(key) for key in (*own, *SCALES) if key in overrides}
    settings = SIZES | {key: target[key] for key in ("hidden_size", "vocab_size", "max_position_embeddings")}
    settings |= {"num_hidden_layers": 2, "num_target_layers": layers, "dflash_config": own}
    config = Qwen3Config(**settings | {"use_sliding_window": "sliding_window" in overrides} | overrides)
    randomized(lambda: model_class(config), seed).save_pretrained(folder)
    return Path(folder)


def randomized(build, seed):
    """Every weight matters: the usual initialisation leaves norms at 1, biases at 0 and attention flat."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model = build()
        torch.manual_seed(seed)
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
            elif any(part in name for part in ("bias", "base_kernel", "codebook", "embed_tokens")):
                weight.normal_(0, 0.5)
            else:
                weight.normal_(0, weight.shape[-1] ** -0.5)
    return model


def byte_tokenizer():
    """One token per byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, merges=[]))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL_TOKENS)
    pad, start, end = SPECIAL_TOKENS
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=end, pad_token=pad, extra_special_tokens=[start], chat_template=CHATML
    )


def tokens(outputs):
    return [output.token_ids for output in outputs]


class ScriptedDrafter(Drafter):
    """Forced acceptance: in a request's step n, the first schedule[n % len(schedule)] drafts are right.

    `answers` are plain decoding's outputs. The one draft after the right ones is wrong, and the rest are right
    again, so a verifier that looks past a refusal shows. An entry of None is a step with no draft for the whole
    batch; without one the drafter can be captured in a graph.
    """

    def __init__(self, answers, schedule, block_size=4):
        self.sequences = [answer.prompt_token_ids + answer.token_ids for answer in answers]
        self.schedule, self.block_size, self.graph_safe = list(schedule), block_size, None not in schedule

    def attach(self, target, layout):
        self.vocab_size, length = target.config.vocab_size, layout.pages_per_slot * layout.page_size
        with layout.device:
            self.scripts = torch.tensor([(tokens + [0] * length)[:length] for tokens in self.sequences])
            self.right = torch.tensor([-1 if count is None else count for count in self.schedule])
            self.steps = torch.zeros(layout.slots, dtype=torch.int64)
            self.at, self.ahead = torch.arange(length), torch.arange(self.block_size - 1)

    def reset(self, slot):
        self.steps[slot].zero_()

    def propose(self, request):
        slots, starts = request.batch.slots, request.batch.starts
        right = self.right[self.steps[slots] % len(self.schedule)]
        self.steps[slots] += 1
        if not self.graph_safe and (right < 0).any():
            return None
        agrees = (request.tokens[slots, None] == self.scripts) | (self.at > starts[:, None, None])
        own = self.scripts[agrees.sum(dim=-1).argmax(dim=-1)]
        drafts = own.gather(1, starts[:, None] + 1 + self.ahead)
        return Proposal((drafts + (self.ahead == right[:, None])) % self.vocab_size)


class BranchingDrafter(ScriptedDrafter):
    """Random trees. The right token is one of four candidates, and scores `lead` more than the rest but for noise."""

    def __init__(self, answers, block_size=8, lead=2.0):
        super().__init__(answers, [block_size], block_size)
        self.lead = lead

    def propose(self, request):
        right, option = super().propose(request).tokens, torch.arange(4, device=self.at.device)
        at = request.batch.starts[:, None] + 1 + self.ahead
        shifts = (option + at[..., None] * 7 // 3) % 4  # [R, S, K], 0 for the right one
        noise = gumbel(request.batch.starts[:, None, None, None], at[..., None, None], 4 * option[:, None] + option)
        pair_scores = noise + self.lead * (shifts == 0)[:, :, None]
        candidates, scores = (right[..., None] + shifts) % self.vocab_size, pair_scores[:, :, 0]
        return Proposal(candidates.gather(2, scores.argmax(2, True))[..., 0], candidates, scores, pair_scores)
