"""How the CUDA kernels divide a product among the GPU's blocks."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar

from specdec.ops.nvrtc import HEADERS, HOPPER_HEADERS, assemble

FOLDER = Path(__file__).parent
LINE = 128  # bytes of each weight row that a stage holds
MOST_SHARED_BYTES = 227 * 1024
SMALL_WEIGHT_BYTES = 2**22
MOST_TOKENS = 192  # of a block
PERSISTENT_TILES = ((128, 256), (128, 192), (128, 160), (128, 144), (128, 128), (128, 96), (64, 160), (64, 96))
INSTRUCTIONS = {"bf16": ("k16.f32.bf16.bf16", ", 0, 0"), "fp8": ("k32.f32.e4m3.e4m3", "")}


def instruction(operands: str, channels: int) -> str:
    """A wgmma names each of a thread's sums, so every width has a text of its own."""
    (kind, layouts), count = INSTRUCTIONS[operands], channels // 2
    places, sums = ", ".join(f"%{i}" for i in range(count)), ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    text = f"wgmma.mma_async.sync.aligned.m64n{channels}{kind} {{{places}}}, %{count}, %{count + 1}, 1, 1, 1"
    return f'asm volatile("{text}{layouts};" : {sums} : "l"(a), "l"(b))'


@dataclass(frozen=True)
class Tiling:
    """All that is fixed when the kernel is compiled. kernel.cu explains the names."""

    operands: str  # bf16, fp8, or nvfp4 weights with BF16 inputs
    tokens: int  # a multiple of 8
    channels: int  # a multiple of 8, or of 16 with nvfp4 or a gate; at most 256
    steps: int  # the most that a block takes
    splits: int = 1
    room: int = 208  # KiB of shared memory
    groups: int = 1  # with nvfp4, a team has four warps for each even share of the channels
    teams: int = 1
    gated: bool = False  # whether the result is SiLU of the first half of the channels, times the second

    files: ClassVar[tuple[str, ...]] = ("kernel.cu",)

    @property
    def outputs(self) -> int:
        return self.channels // 2 if self.gated else self.channels

    @property
    def box_rows(self) -> int:
        """Of the weight, in one copy."""
        return self.outputs

    @property
    def threads(self) -> int:
        return 32 * self.warps + 32

    @property
    def fp4(self) -> bool:
        return self.operands == "nvfp4"

    @property
    def warps(self) -> int:
        return 4 * (self.groups * self.teams if self.fp4 else -(-self.tokens // 64))

    @property
    def stage_bytes(self) -> int:
        return LINE * ((4 if self.fp4 else 1) * self.tokens + self.channels)

    @property
    def scale_bytes(self) -> int:
        return 16 * (self.steps | 1) * self.channels if self.fp4 else 16

    @property
    def stages(self) -> int:
        fitting = min((1024 * self.room - self.fp4 * self.scale_bytes) // self.stage_bytes, 32)
        return max(2, self.steps) if fitting >= self.steps else max(2, self.teams, fitting // self.teams * self.teams)

    @property
    def shared_bytes(self) -> int:
        parts = 4 * (4 * self.teams if self.fp4 else 1) * self.tokens * (self.channels // 16 * 16 + 8)
        # The tensor cores read whole sets of 64 tokens, even from the last stage.
        reach = 0 if self.fp4 else (self.stages - 1) * self.stage_bytes + 16 * self.warps * LINE
        rest = self.scale_bytes + 4 * self.tokens + 16 * self.stages
        return max(reach, max(self.stages * self.stage_bytes, parts) + rest)

    def grid(self, rows: int, outputs: int) -> tuple[int, int, int]:
        return self.splits * -(-rows // self.tokens), -(-outputs // self.outputs), 1

    def source(self) -> str:
        sums = [HEADERS / "nvfp4.cuh", FOLDER / "nvfp4_sums.cuh"] if self.fp4 else [FOLDER / "sums.cuh"]
        own = [FOLDER / name for name in self.files]
        return assemble(self.definitions(), [*HOPPER_HEADERS, FOLDER / "products.cuh", *sums, *own])

    def definitions(self) -> dict[str, object]:
        return {
            "FP4": int(self.fp4),
            "SCALED": int(self.operands != "bf16"),
            "GATED": int(self.gated),
            "BLOCK_THREADS": self.threads,
            "TOKENS": self.tokens,
            "CHANNELS": self.channels,
            "SPLITS": self.splits,
            "WARPS": self.warps,
            "TEAMS": self.teams,
            "STEPS": self.steps if self.fp4 else 1,
            "BLOCKS_PER_SM": 2 if self.fp4 and self.shared_bytes < 112 * 1024 and self.warps <= 12 else 0,
            "STAGES": self.stages,
            "SHARED_BYTES": self.shared_bytes,
            "CLUSTERED": f"__cluster_dims__({self.splits}, 1, 1)" if self.splits > 1 else "",
            "WGMMA(sums, a, b)": "" if self.fp4 else instruction(self.operands, self.channels),
        }


@dataclass(frozen=True)
class PersistentTiling(Tiling):
    """For persistent.cu, which has no NVFP4. A block takes all the shared memory."""

    pair: int = 1
    processors: int = 132

    files = ("persistent.cuh", "persistent.cu")

    @property
    def box_rows(self) -> int:
        return self.outputs if self.pair == 1 else self.channels // 2

    @property
    def threads(self) -> int:
        """A thread with 128 sums or more needs the registers that a fetching group of four warps can give up."""
        held = self.channels // 2 * min(self.splits, 2)
        return 32 * self.warps + (128 if held >= 128 and self.tokens == 128 else 32)

    @property
    def passes(self) -> int:
        """The widest tiles leave in two halves, so that there is room for a fourth stage."""
        return 2 if self.outputs == 256 else 1

    @property
    def result_bytes(self) -> int:
        return 2 * self.tokens * (self.outputs // self.passes | 8)

    @property
    def stages(self) -> int:
        return min(8, (MOST_SHARED_BYTES - self.result_bytes) // (self.stage_bytes + 16))

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.stage_bytes + 16) + self.result_bytes

    def grid(self, rows: int, outputs: int) -> tuple[int, int, int]:
        tiles = -(-rows // (self.pair * self.tokens)) * -(-outputs // self.outputs)
        return self.pair * min(tiles, self.processors // self.pair), 1, 1

    def definitions(self) -> dict[str, object]:
        clustered = "__cluster_dims__(2, 1, 1)" if self.pair == 2 else ""
        return super().definitions() | {"PAIR": self.pair, "PASSES": self.passes, "CLUSTERED": clustered}


@cache
def choose_tiling(
    operands: str, rows: int, channels: int, steps: int, processors: int, exact: bool = False, gated: bool = False
) -> Tiling:
    """`steps` counts the lines in a row of weights.

    Only the splits order a sum, and with `exact` they follow from the weight alone. NVFP4 is never exact here.
    """
    splits, fp4 = 1, operands == "nvfp4"
    if channels <= 32 * processors and steps >= 16:  # without splits, tiles would be too narrow
        splits = 4 if channels < 1024 and not fp4 else 2
    if fp4:
        return choose_clusters(operands, rows, channels, steps, splits, processors, gated)

    if rows <= MOST_TOKENS:
        if splits > 1 and not exact and rows <= 32 and steps < 100 and (steps > 32 or operands == "bf16"):
            splits = 4
        # Inside a whole step, a small weight is multiplied faster by fewer or smaller clusters, or fewer gated blocks.
        small = operands == "bf16" and channels * steps * LINE <= SMALL_WEIGHT_BYTES
        if small and splits > 1 and rows <= 32:
            processors = processors * 5 // 9
        elif small and splits > 1 and rows <= 64 and not exact:
            splits = 2
        elif small and gated and rows <= 8:
            processors = processors * 3 // 8
        return choose_clusters(operands, rows, channels, steps, splits, processors, gated)

    # A block that has one narrow tile gains nothing by persisting.
    tiles = -(-rows // 128) * -(-channels // 128)
    if not exact and (splits > 2 or splits * tiles > processors):
        splits = 1
    one_round = rows <= 512 and splits <= 2 and splits * tiles <= processors
    if one_round or channels % (16 if gated else 8) or channels < 96:
        return choose_clusters(operands, rows, channels, steps, splits, processors, gated)
    return choose_persistent(operands, rows, channels, steps, splits, processors, gated)


def choose_clusters(
    operands: str, rows: int, channels: int, steps: int, splits: int, processors: int, gated: bool
) -> Tiling:
    """Even shares for all the processors, in as few rounds as can be. Rows are rounded up, to save compilations."""
    fp4 = operands == "nvfp4"
    token_tiles = 1 if rows <= MOST_TOKENS else -(-rows // 128)
    tokens = 128 if token_tiles > 1 else next(size for size in (8, 16, 32, 64, 128, 192) if size >= rows)
    widest, unit = 96 if fp4 else 256 if tokens <= 128 else 160, 16 if fp4 or gated else 8
    blocks = max(1, processors // (splits * token_tiles))
    rounds = -(-channels // (widest * blocks))
    width = max(16, -(-channels // (rounds * blocks * unit)) * unit)
    # Clusters of four leave processors over unless two blocks fit on each.
    room = 108 if splits == 4 or fp4 else 208
    # Expanding NVFP4 is bound by arithmetic, and wants more than four warps, but few enough for two blocks to fit.
    teams = 2 if fp4 and splits * rounds > 1 else 1
    groups = max(count for count in (1, 2, 3) if width // 16 % count == 0) if fp4 and teams == 1 else 1
    return Tiling(operands, tokens, width, -(-steps // splits), splits, room, groups, teams, gated)


def choose_persistent(
    operands: str, rows: int, channels: int, steps: int, splits: int, processors: int, gated: bool
) -> Tiling:
    """The tile whose rounds take the least time. Beside its sums, each costs as much as 40 more channels would."""

    def time(tile: tuple[int, int]) -> int:
        tokens, width = tile
        tiles, leaves_by_rows = -(-rows // tokens) * -(-channels // width), width % 64 > 0
        return -(-tiles // processors) * (tokens * width // 128 + 40 + 8 * leaves_by_rows)

    widest = min(channels, 256 if splits == 1 else 192)  # with splits, a thread holds two sets of sums
    tokens, width = min((tile for tile in PERSISTENT_TILES if tile[1] <= widest), key=time)
    token_tiles = -(-rows // tokens)
    pair = 2 if tokens == 128 and (token_tiles % 2 == 0 or token_tiles > 16) else 1
    return PersistentTiling(operands, tokens, width, steps, splits, gated=gated, pair=pair, processors=processors)
