// A tile's sums, for NVFP4 weights and few tokens.

// c [16, 8] += a [16, 16] b [16, 8]
INLINE void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

INLINE u32 expand_scale(u32 e4m3) { return raise_scales(e4m3 * 0x00100010); }

// Nibbles i and i + 4. One multiplication makes a copy for the magnitude and one for the sign.
INLINE u32 expand(u32 codes, int i, u32 scale) {
    const u32 pair = codes >> i / 2 * 8 & 0x000F000F << i % 2 * 4;
    return times(pair * (0x1040 >> i % 2 * 4) & 0x81C081C0, scale);
}

// Here the weights are the left operand. A warp takes a quarter of a stage's depth for TILES of 16 channels, and a
// lane one block of 16 codes from each of its rows. A product does not notice their order if x has it too.
struct Sums {
    static constexpr int LAG = 0, GROUPS = WARPS / TEAMS / 4, TILES = CHANNELS / 16 / GROUPS;
    float sums[TILES][TOKENS / 8][4] = {};

    // Neighbouring groups are two rows apart, or they would meet in a bank.
    static INLINE int own_row() { return group() % 4 * 2 + group() / 4; }
    static INLINE int channel(int tile, int half) {
        return 16 * (warp() / 4 % GROUPS * TILES + tile) + 8 * half + own_row();
    }

    INLINE void add(const Stage& stage, const BlockScales& scales, int step) {
        const int quarter = warp() % 4, byte = (2 * quarter + place() / 2 ^ own_row()) * 16 + place() % 2 * 8;
        u32 x[TOKENS / 8][8];
#pragma unroll
        for (int i = 0; i < TOKENS / 4; i++) {
            const uint4 v = *(const uint4*)&stage.x[quarter][i / 2 * 8 + group()][(2 * place() + i % 2 ^ group()) * 16];
            u32* pairs = &x[i / 2][i % 2 * 4];
            pairs[0] = __byte_perm(v.x, v.z, 0x5410), pairs[1] = __byte_perm(v.x, v.z, 0x7632);
            pairs[2] = __byte_perm(v.y, v.w, 0x5410), pairs[3] = __byte_perm(v.y, v.w, 0x7632);
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            u32 w[2][8];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint2 codes = *(const uint2*)&stage.weights[channel(tile, half)][byte];
                const u32 scale = expand_scale(scales[channel(tile, half)][16 * step + 4 * quarter + place()]);
#pragma unroll
                for (int i = 0; i < 8; i++) w[half][i] = expand(i < 4 ? codes.x : codes.y, i % 4, scale);
            }
#pragma unroll
            for (int i = 0; i < 8; i += 2)
#pragma unroll
                for (int n = 0; n < TOKENS / 8; n++)
                    mma(sums[tile][n], w[0][i], w[1][i], w[0][i + 1], w[1][i + 1], x[n][i], x[n][i + 1]);
        }
        __syncwarp();
    }

    INLINE void finish() {}

    INLINE void write(Parts& parts) const {
        const int part = 4 * team() + warp() % 4;
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
#pragma unroll
            for (int i = 0; i < TOKENS / 2; i++)
                parts[part][i / 4 * 8 + 2 * place() + i % 2][channel(tile, i / 2 % 2)] = sums[tile][i / 4][i % 4];
    }
};
