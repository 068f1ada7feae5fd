"""How the CUDA kernel for NVFP4 weights divides a product among the GPU's blocks."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from specdec.ops.nvrtc import HEADERS, HOPPER_HEADERS, assemble

FOLDER = Path(__file__).parent
SOURCES = *HOPPER_HEADERS, HEADERS / "nvfp4.cuh", FOLDER / "expand.cuh", FOLDER / "kernel.cu"
LINE = 64  # values of the depth
ROW_BYTES = 128  # of a stage
FEW_TOKENS = 32


class Plan(NamedTuple):
    most_channels: int  # whose sums fit the registers
    x_lines: int  # of a stage
    x_stages: int
    most_code_stages: int  # more of them would only hold up the first stage of x


PLANS = {  # by a tile's tokens
    16: Plan(192, 4, 4, 10),
    32: Plan(192, 2, 4, 10),
    64: Plan(192, 2, 8, 3),
    96: Plan(192, 2, 5, 3),
    128: Plan(192, 2, 4, 2),
    192: Plan(192, 1, 4, 8),
    256: Plan(128, 1, 4, 6),
}


@dataclass(frozen=True)
class Tiling:
    """All that is fixed when the kernel is compiled. kernel.cu explains the names."""

    tokens: int
    channels: int  # a multiple of 64
    splits: int = 1

    @property
    def blocks_per_processor(self) -> int:
        """With few tokens, the time goes into reading weights, which the next product then begins early."""
        return 2 if self.tokens <= FEW_TOKENS else 1

    @property
    def registers(self) -> int:
        """What a multiplying thread raises its registers to, if an even share is too few. Else 0."""
        groups = self.channels // 64
        if self.tokens * groups <= 384:
            return 0
        share = 512 // (groups + 1) // 8 * 8
        return (share * (groups + 1) - 32) // groups // 8 * 8

    @property
    def threads(self) -> int:
        """Only a whole warpgroup can give up its registers."""
        return 2 * self.channels + (128 if self.registers else 64)

    @property
    def batch(self) -> int:
        """Products that are issued together: four where the registers hold their operands twice over."""
        return 4 if self.tokens == 64 or (self.tokens <= 128 and self.channels <= 128) else 2

    @property
    def plan(self) -> Plan:
        return PLANS[self.tokens]

    @property
    def x_bytes(self) -> int:
        return self.plan.x_stages * self.plan.x_lines * self.tokens * ROW_BYTES

    @property
    def code_stages(self) -> int:
        room = 224 * 1024 // self.blocks_per_processor - self.x_bytes
        return min(room // (self.channels * ROW_BYTES), self.plan.most_code_stages)

    @property
    def shared_bytes(self) -> int:
        stages = self.x_bytes + self.code_stages * self.channels * ROW_BYTES
        parts = 32 * self.channels * self.splits * -(-self.tokens // (8 * self.splits)) if self.splits > 1 else 0
        return max(stages, parts) + 16 * (self.plan.x_stages + self.code_stages + 1)

    def grid(self, rows: int, channels: int) -> tuple[int, int, int]:
        """Channels go first, since the weight is more likely than x to stay in the L2 cache."""
        return self.splits * -(-channels // self.channels), -(-rows // self.tokens), 1

    def source(self) -> str:
        definitions = {
            "TOKENS": self.tokens,
            "CHANNELS": self.channels,
            "SPLITS": self.splits,
            "X_LINES": self.plan.x_lines,
            "X_STAGES": self.plan.x_stages,
            "CODE_STAGES": self.code_stages,
            "BATCH": self.batch,
            "REGISTERS": self.registers,
            "ALL_THREADS": self.threads,
            "BLOCKS_PER_SM": self.blocks_per_processor,
            "SHARED_BYTES": self.shared_bytes,
            "CLUSTERED": f"__cluster_dims__({self.splits}, 1, 1)" if self.splits > 1 else "",
            "WGMMA(sums, a, b)": self.instruction(),
        }
        return assemble(definitions, SOURCES)

    def instruction(self) -> str:
        """It names each of a thread's sums, so every width has a text of its own."""
        count = self.tokens // 2
        places = [f"%{i}" for i in range(count + 5)]
        operands = f"{{{', '.join(places[:count])}}}, {{{', '.join(places[count:-1])}}}, {places[-1]}"
        text = f"wgmma.mma_async.sync.aligned.m64n{self.tokens}k16.f32.bf16.bf16 {operands}, 1, 1, 1, 0;"
        sums = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
        return f'asm volatile("{text}" : {sums} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))'


@cache
def choose_tiling(rows: int, channels: int, lines: int, processors: int, exact: bool = False) -> Tiling:
    """The fastest by `estimate_cycles`. Only the splits order a sum, and with `exact` they follow from the weight."""
    if exact:
        wanted = 4 if channels <= 24 * processors else 2 if channels <= 48 * processors else 1
        splits = [max(1, min(wanted, lines // 8))]
    else:
        splits = [count for count in range(1, 5 if rows <= FEW_TOKENS else 6) if count == 1 or lines >= 4 * count]
    tilings = [
        Tiling(tokens, width, count)
        for tokens, plan in PLANS.items()
        for width in range(64, plan.most_channels + 1, 64)
        for count in splits
    ]
    return min(tilings, key=partial(estimate_cycles, rows, channels, lines, processors))


def estimate_cycles(rows: int, channels: int, lines: int, processors: int, tiling: Tiling) -> float:
    """Fitted to the times of ten layers' shapes on an H200, from 16 to 8,192 rows."""
    across, along, _ = tiling.grid(rows, channels)
    usable = processors if tiling.splits <= 2 else processors * 7 // 8  # larger clusters leave some over
    rounds = -(-across * along // (usable // tiling.splits * tiling.splits))
    multiplying = tiling.channels / 64 * (1.5 * tiling.tokens + 140) + 60
    fetching = (128 * tiling.tokens + 36 * tiling.channels) / 40
    ends = 2100 + tiling.tokens * tiling.channels * (0.3 if tiling.splits > 1 else 0.11)
    return rounds * (-(-lines // tiling.splits) * max(multiplying, fetching) + ends)
