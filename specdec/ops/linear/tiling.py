"""How the CUDA kernel divides a product among the GPU's blocks."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent
LINE = 128  # bytes of each weight row that a stage holds
MOST_SHARED_BYTES = 227 * 1024
SMALL_WEIGHT_BYTES = 2**22
MOST_FP4_TOKENS = 32  # of a block
BAND_ROWS = 2048
INSTRUCTIONS = {"bf16": ("k16.f32.bf16.bf16", ", 0, 0"), "fp8": ("k32.f32.e4m3.e4m3", "")}


@dataclass(frozen=True)
class Tiling:
    """All that is fixed when the kernel is compiled. kernel.cu explains the names."""

    operands: str  # bf16, fp8, or nvfp4 weights with BF16 inputs
    tokens: int  # a multiple of 8, at most 192
    channels: int  # a multiple of 8, or with nvfp4 of 16; at most 256
    steps: int  # the most that a block takes
    splits: int = 1
    room: int = 208  # KiB of shared memory
    groups: int = 1  # with nvfp4, a team has four warps for each even share of the channels
    teams: int = 1
    banded: bool = False  # whether a band of rows meets all channels before the next, and so stays in the L2 cache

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

    def grid(self, rows: int, channels: int) -> tuple[int, int, int]:
        bands = -(-rows // BAND_ROWS) if self.banded else 1
        return self.splits * -(-rows // (self.tokens * bands)), -(-channels // self.channels), bands

    def source(self) -> str:
        definitions = {
            "FP4": int(self.fp4),
            "TOKENS": self.tokens,
            "CHANNELS": self.channels,
            "SPLITS": self.splits,
            "BANDED": int(self.banded),
            "WARPS": self.warps,
            "TEAMS": self.teams,
            "STEPS": self.steps if self.fp4 else 1,
            "BLOCKS_PER_SM": 2 if self.fp4 and self.shared_bytes < 112 * 1024 and self.warps <= 12 else 0,
            "STAGES": self.stages,
            "SHARED_BYTES": self.shared_bytes,
            "CLUSTERED": f"__cluster_dims__({self.splits}, 1, 1)" if self.splits > 1 else "",
            "WGMMA(sums, a, b)": "" if self.fp4 else self.instruction(),
        }
        lines = [f"#define {name} {value}" for name, value in definitions.items()]
        return "\n".join(lines + [(FOLDER / name).read_text() for name in ("hopper.cuh", "products.cuh", "kernel.cu")])

    def instruction(self) -> str:
        """It names each of a thread's sums, so every width has a text of its own."""
        (kind, layouts), count = INSTRUCTIONS[self.operands], self.channels // 2
        places, sums = ", ".join(f"%{i}" for i in range(count)), ", ".join(f'"+f"(sums[{i}])' for i in range(count))
        text = f"wgmma.mma_async.sync.aligned.m64n{self.channels}{kind} {{{places}}}, %{count}, %{count + 1}, 1, 1, 1"
        return f'asm volatile("{text}{layouts};" : {sums} : "l"(a), "l"(b))'


@cache
def choose_tiling(operands: str, rows: int, channels: int, steps: int, processors: int, exact: bool = False) -> Tiling:
    """Even shares for all the processors, in as few rounds as can be. `steps` counts the lines in a row of weights.

    Rows are rounded up, since every tiling is a compilation. Only the splits and the teams order a sum, and with
    `exact` they follow from the weight alone.
    """
    fp4, banded = operands == "nvfp4", exact and rows > 512
    exact_splits = 2 if channels <= 32 * processors and steps >= 16 else 1
    rows = min(rows, MOST_FP4_TOKENS) if exact and fp4 else rows
    token_tiles = 1 if rows <= 192 else -(-rows // 128)
    tokens = 128 if token_tiles > 1 else next(size for size in (8, 16, 32, 64, 128, 192) if size >= rows)
    if token_tiles > 4:
        width, splits = 256 if channels * token_tiles >= 128 * processors else 128, exact_splits if exact else 1
        return Tiling(operands, tokens, width, -(-steps // splits), splits, banded=banded)

    splits = 1
    if channels * token_tiles <= 32 * processors and steps >= 16:  # without splits, tiles would be too narrow
        splits = 4 if not fp4 and (channels < 1024 or (tokens <= 32 and steps < 100)) else 2
        # Inside a whole step, a small weight is multiplied faster by fewer clusters, or smaller ones.
        if operands == "bf16" and rows <= 64 and channels * steps * LINE <= SMALL_WEIGHT_BYTES:
            splits, processors = (2, processors) if rows > 32 else (splits, processors * 5 // 9)
    splits = exact_splits if exact else splits
    widest, unit = (96, 16) if fp4 else (256 if tokens <= 128 else 160, 8)
    blocks = max(1, processors // (splits * token_tiles))
    rounds = -(-channels // (widest * blocks))
    width = max(16, -(-channels // (rounds * blocks * unit)) * unit)
    # Clusters of four leave processors over unless two blocks fit on each.
    room = 108 if splits == 4 or fp4 else 208
    # Expanding NVFP4 is bound by arithmetic, and wants more than four warps, but few enough for two blocks to fit.
    teams = 2 if fp4 and splits * rounds > 1 else 1
    groups = max(count for count in (1, 2, 3) if width // 16 % count == 0) if fp4 and teams == 1 else 1
    return Tiling(operands, tokens, width, -(-steps // splits), splits, room, groups, teams, banded)
