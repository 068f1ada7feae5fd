import logging
from dataclasses import dataclass, replace
from functools import cache

from specdec.cache.pages import CACHE_FORMATS, CacheLayout
from specdec.cache.recurrent import RECURRENT_CACHES
from specdec.drafters.interface import Drafter
from specdec.engine.drafts import CHAIN, NO_DRAFT, Draft, tree_of
from specdec.engine.runner import NoDrafter
from specdec.errors import require, require_choice
from specdec.hardware import free_bytes
from specdec.ops.card import card_of
from specdec.ops.tree import MAX_NODES
from specdec.quant.layers import FORMATS
from specdec.targets.config import TargetConfig
from specdec.targets.exact import why_costly, why_inexact
from specdec.targets.target import Target

log = logging.getLogger(__name__)
warn_once = cache(log.warning)  # a command makes many engines
tell_once = cache(log.info)

DEFAULT_MAX_LEN = 4096
CACHE_SHARE_OF_FREE_MEMORY = 0.8
HINT_TOKENS = 15
SMALLEST_EXACT_PAGE = 64  # a tile of keys
MOST_CHEAP_EXACT_REQUESTS = 8
SMALLER_TREES = (8, 16, 32)  # that the automatic choice has beside the largest


@dataclass
class EngineSettings:
    max_batch: int = 8
    max_len: int | None = None  # prompt and output together; by default 4096, or the target's limit if lower
    cache_tokens: int | None = None  # by default max_batch * max_len, or what fits in memory
    page_size: int = 64
    prefill_tokens: int = 8192  # prompt tokens per step
    graphs: bool | None = None  # by default wherever the ops and the drafter can be captured
    overlap: bool | None = None  # launch a step before the last one is read; by default on a GPU
    recurrent_cache: str = "replay"  # how a hybrid target leaves refused drafts out of its state; or snapshots
    drafter_format: str = "bf16"  # of a trained drafter's layers: bf16 (as they are), fp8 or nvfp4
    drafter_head_format: str = "bf16"  # and of its copy of the head
    draft: str = "chain"  # what a step verifies: chain, tree, or auto for whichever is fastest, no draft included
    tree_nodes: int | None = None  # with the anchor; under auto, the most; by default the most that the target takes
    hint_tokens: int | None = None  # the most that a step takes from a hint; by default what the drafter has room for
    prefix_cache: bool = True  # skip the start of a prompt that an earlier one had, if the drafter `shares_prefixes`
    saved_states: int = 16  # the most recurrent states that the prefix cache keeps of a hybrid target
    exact: bool | None = None  # the same logits to the bit, with any draft and batch; by default where it is cheap
    lookup: bool = False  # beside the drafter, draft from what came earlier in the prompt and the output
    cache_format: str = "bf16"  # of the target's keys and values: bf16 (as they are), or fp8, which changes its output
    drafter_cache_format: str = "bf16"  # and of the drafter's, which cannot change it
    recycle: bool = False  # favour in each draft what the target picked beyond the last refused one

    def __post_init__(self) -> None:
        for name in ("max_batch", "max_len", "cache_tokens", "page_size", "prefill_tokens", "saved_states"):
            value = getattr(self, name)
            optional = value is None and name in ("max_len", "cache_tokens")
            require(optional or (isinstance(value, int) and value > 0), f"{name} is {value!r}: give 1 or more.")
        for name in ("prefix_cache", "lookup", "recycle"):
            require(isinstance(value := getattr(self, name), bool), f"{name} is {value!r}: give true or false.")
        size = self.page_size
        require(size >= 16 and size & (size - 1) == 0, f"page_size is {size}: give a power of two, 16 or more.")
        require_choice("recurrent_cache", self.recurrent_cache, tuple(RECURRENT_CACHES))
        require_choice("drafter_format", self.drafter_format, FORMATS)
        require_choice("drafter_head_format", self.drafter_head_format, FORMATS)
        require_choice("cache_format", self.cache_format, CACHE_FORMATS)
        require_choice("drafter_cache_format", self.drafter_cache_format, CACHE_FORMATS)
        require_choice("draft", self.draft, ("chain", "tree", "auto"))
        for name, allowed in (("tree_nodes", range(2, MAX_NODES + 1)), ("hint_tokens", range(MAX_NODES))):
            fits = (value := getattr(self, name)) is None or (isinstance(value, int) and value in allowed)
            require(fits, f"{name} is {value!r}: give {allowed[0]} to {allowed[-1]}.")
        require(isinstance(self.exact, bool | None), f"exact is {self.exact!r}: give true, false or null.")
        if self.exact:
            least = SMALLEST_EXACT_PAGE
            require(size >= least, f"Exact decoding needs a page_size of {least} or more, not {size}: raise it.")
        if self.draft == "chain":
            require(self.tree_nodes is None, "tree_nodes does nothing for chains: set draft to tree or auto.")

    def check_drafter(self, drafter: object) -> None:
        """For an engine that a user asks for. One that is only a drafter's baseline shares its settings."""
        require(drafter is not None or self.draft != "tree", "A tree needs a drafter: give one, or set draft to chain.")
        require(
            drafter is not None or not self.lookup, "lookup needs a drafter: for a lookup alone, use the n-gram one."
        )
        require(drafter is not None or not self.recycle, "recycle needs a drafter: give one, or leave it off.")

    def taking_hints(self, target: TargetConfig, drafter: Drafter | None) -> "EngineSettings":
        """With room for hints even if there is no drafter, unless that room would be taken from requests."""
        if drafter is not None or self.hint_tokens is not None:
            return self
        if target.is_hybrid or self.cache_tokens is not None:
            log.info("Hints are not used, since room for them takes cache: set engine.hint_tokens=%d", HINT_TOKENS)
            return replace(self, hint_tokens=0)
        return replace(self, hint_tokens=HINT_TOKENS)

    def steady(self) -> "EngineSettings":
        """For measuring a drafter's acceptance, which must not depend on the load: the chain in place of auto."""
        return replace(self, draft="chain", tree_nodes=None) if self.draft == "auto" else self

    def uses_graphs(self, target: Target, drafter: Drafter) -> bool:
        decoder = target.decoder
        capturable = target.device.type == "cuda" and decoder.ops.backend != "reference" and drafter.graph_safe
        if self.graphs:
            reason = decoder.why_no_graphs
            require(reason is None, f"{target.config.name} has no CUDA graphs, since {reason}: unset graphs.")
            require(capturable, "CUDA graphs need a GPU, its kernels and a graph_safe drafter.")
        return capturable and decoder.graph_safe and self.graphs is not False

    def why_no_trees(self, target: TargetConfig) -> str | None:
        if target.why_generic:
            return f"{target.name} is a generic target, which cannot verify trees: use chains."
        if target.is_hybrid and self.recurrent_cache != "replay":
            return f"The recurrent_cache {self.recurrent_cache} cannot verify trees: use replay, or chains."
        return None

    def hinted_chain(self, target: TargetConfig, drafter: Drafter) -> Draft:
        """The draft in place of a chain once guesses are looked up. A tree of the same width holds both kinds."""
        fits = self.draft == "chain" and not self.why_no_trees(target) and drafter.block_size <= MAX_NODES
        return tree_of(drafter.block_size) if fits else CHAIN

    def tree_sizes(self, target: TargetConfig) -> list[int]:
        """The automatic choice does without trees where there can be none, unless their size is given."""
        obstacle = self.why_no_trees(target)
        if self.draft == "chain" or (obstacle and self.draft == "auto" and self.tree_nodes is None):
            return []
        require(obstacle is None, obstacle or "")
        most = min(target.family.max_window, MAX_NODES)
        nodes = self.tree_nodes or most
        require(nodes <= most, f"A hybrid target verifies trees of up to {most} nodes, not {nodes}: lower tree_nodes.")
        return [size for size in SMALLER_TREES if size < nodes and self.draft == "auto"] + [nodes]

    def drafts(self, target: TargetConfig, drafter: Drafter) -> list[Draft]:
        """What steps may draft, the narrowest first."""
        if drafter.block_size == 1:
            return [NO_DRAFT]
        if isinstance(drafter, NoDrafter):
            most = target.family.max_window - 1
            require(
                drafter.block_size - 1 <= most, f"A hybrid target verifies up to {most} guesses: lower hint_tokens."
            )
            return [NO_DRAFT, CHAIN] if self.draft == "auto" else [CHAIN]
        drafts = {"chain": [CHAIN], "tree": [], "auto": [NO_DRAFT, CHAIN]}[self.draft]
        drafts += map(tree_of, self.tree_sizes(target))
        return sorted(drafts, key=lambda draft: draft.width(drafter.block_size))

    def context_limit(self, target: TargetConfig) -> int:
        if self.max_len is None:
            return min(DEFAULT_MAX_LEN, target.max_positions)
        if self.max_len > target.max_positions:
            excess = f"max_len {self.max_len} is past the {target.max_positions} positions of {target.name}"
            require(not target.why_generic, f"{excess}, which a generic target cannot go beyond: lower it.")
            require(target.rotary.kind != "dynamic", f"{excess}, where dynamic RoPE is not supported: lower it.")
            log.warning("%s, so its output may degrade there", excess)
        return self.max_len

    def is_exact(self, target: Target) -> bool:
        """A target that cannot be is refused only if that was asked for."""
        if self.exact is None:
            return self.why_not_exact_by_default(target) is None
        if not self.exact:
            return False
        obstacle = why_inexact(target.decoder)
        require(obstacle is None, f"Decoding cannot be exact, since {obstacle}: unset exact.")
        require(
            not target.config.is_hybrid or self.recurrent_cache == "replay",
            f"Decoding cannot be exact with the recurrent_cache {self.recurrent_cache}: use replay, or unset exact.",
        )
        return True

    def why_not_exact_by_default(self, target: Target) -> str | None:
        if obstacle := why_inexact(target.decoder):
            return obstacle
        if self.page_size < SMALLEST_EXACT_PAGE:
            return f"page_size is below {SMALLEST_EXACT_PAGE}"
        cost = why_costly(target)
        if self.cache_format != "bf16":
            cost = cost or f"the cache is in {self.cache_format}"
        if self.max_batch > MOST_CHEAP_EXACT_REQUESTS:
            cost = cost or f"max_batch is above {MOST_CHEAP_EXACT_REQUESTS}"
        if self.draft != "chain" or self.lookup:
            cost = cost or "steps may verify trees"
        return cost and f"it may cost over 5% where {cost}; engine.exact=true turns it on"

    def tell_whether_exact(self, target: Target) -> None:
        """Where there is a choice, and the user has not said no."""
        if self.is_exact(target):
            tell_once("Decoding is exact: the output is the same with any drafter and batch")
        elif self.exact is None and target.device.type == "cuda":
            tell_once(f"Decoding is not exact, since {self.why_not_exact_by_default(target)}")

    def check_cache_formats(self, target: Target, drafter: Drafter) -> None:
        config, card = target.config, card_of(target.device)
        for name in ("cache_format", "drafter_cache_format"):
            require(
                getattr(self, name) == "bf16" or card.has_fp8 or target.decoder.ops.backend == "reference",
                f"{name}=fp8 needs a GPU of sm_89 (Ada) or later, and this one is sm_{card.capability}: use bf16.",
            )
        if self.drafter_cache_format == "fp8" and not isinstance(drafter, NoDrafter):
            require(
                drafter._keys_and_values_per_token(target),
                f"{type(drafter).__name__} has no keys and values to round: leave drafter_cache_format at bf16.",
            )
        if self.cache_format == "fp8" and config.shape.qkv_bias:
            warn_once(f"{config.name} has biases in its keys. If they are large, as in Qwen2, FP8 can ruin its output")
        if self.cache_format == "fp8" and config.quantization and config.quantization.cache:
            warn_once(f"{config.name} has its own scheme for the cache, which is not used: ours has a scale of 1")

    def layout(self, target: Target, drafter: Drafter, max_len: int) -> CacheLayout:
        self.check_cache_formats(target, drafter)
        self.tell_whether_exact(target)
        window = max(drafter.block_size, *(draft.nodes for draft in self.drafts(target.config, drafter)))
        pages_per_slot = -(-(max_len + window) // self.page_size)
        # One more slot and one more page take the padding rows.
        sizes = self.max_batch + 1, 1, self.page_size, pages_per_slot
        layout = CacheLayout(
            *sizes, target.device, target.dtype, window, self.recurrent_cache, exact=self.is_exact(target)
        )
        layout = replace(layout, cache_format=self.cache_format, drafter_cache_format=self.drafter_cache_format)
        page_bytes = self.page_size * cell_bytes(target, drafter, layout)  # first, since a drafter may load its weights
        room = int(CACHE_SHARE_OF_FREE_MEMORY * free_bytes(target.device))
        states = layout.slots * target.decoder.bytes_per_slot(layout)
        require(
            states <= room,
            f"The recurrent states of {self.max_batch} requests take {states / 2**30:.1f} GiB, "
            f"and there is room for {room / 2**30:.1f}: lower max_batch.",
        )
        fitting = (room - states) // max(page_bytes, 1)  # a hybrid may have no attention layer
        if self.cache_tokens is None:
            pages = min(self.max_batch * pages_per_slot, fitting)
        else:
            pages = -(-self.cache_tokens // self.page_size)
        require(0 < pages <= fitting, f"Memory is free for a cache of {fitting * self.page_size} tokens: ask for less.")
        if self.draft == "auto":  # its trees must not take the room of a request that fits with the chain
            pages = min(pages + -(-(window - drafter.block_size) // self.page_size), fitting)
        if self.prefix_cache and drafter.shares_prefixes and target.config.is_hybrid:  # requests' pages come first
            saved = (room - states - pages * page_bytes) // target.decoder.bytes_per_saved_state(layout)
            if saved < self.saved_states:
                log.info("The prefix cache has memory for %d saved states: lower cache_tokens for more", saved)
            layout = replace(layout, saved_states=min(saved, self.saved_states))
        return replace(layout, pages=layout.pages + pages)


def cell_bytes(target: Target, drafter: Drafter, layout: CacheLayout) -> int:
    """What a token takes in all caches. Whatever a drafter keeps beside keys and values is in the model's type."""
    paged = drafter._keys_and_values_per_token(target)
    return (
        target.decoder.cached_per_token * layout.cache_dtype.itemsize
        + paged * layout.for_drafter().cache_dtype.itemsize
        + (drafter.cached_per_token(target) - paged) * layout.dtype.itemsize
    )
