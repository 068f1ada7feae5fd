// A tile's sums, for operands that the tensor cores take as they are, and for NVFP4 weights.
// In the tensor cores' layouts a lane is in one of 8 groups, at one of 4 places.

INLINE int warp() { return threadIdx.x / 32; }
INLINE int lane() { return threadIdx.x % 32; }
INLINE int team() { return TEAMS == 1 ? 0 : warp() / (WARPS / TEAMS); }
INLINE int group() { return threadIdx.x % 32 / 4; }
INLINE int place() { return threadIdx.x % 4; }

INLINE void prefetch(const void* global) { asm volatile("prefetch.global.L1 [%0];" :: "l"(global)); }

// Before the copy engine or the tensor cores read what this thread wrote to shared memory.
INLINE void publish_to_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

using Line = u8[128];
constexpr int LINES = FP4 ? 4 : 1;  // of x, that go with one line of weights
constexpr int PARTS = LINES * TEAMS;  // that a sum comes in
constexpr int PITCH = CHANNELS / 16 * 16 + 8;  // spreads a column over the banks
using Parts = float[PARTS][TOKENS][PITCH];
using BlockScales = u8[FP4 ? CHANNELS : 1][16 * (STEPS | 1)];  // 16 for each step

struct Stage { Line x[LINES][TOKENS], weights[CHANNELS]; };

// A GATED weight has the gate's rows, and then as many that they multiply. A tile takes half its channels from each.
constexpr int HALVES = GATED ? 2 : 1, OUTPUTS = CHANNELS / HALVES;

INLINE void copy_weights(Stage& stage, const TensorMap& weight, int step, int channel, int channels, Barrier& landed,
                         u64 policy) {
#pragma unroll
    for (int half = 0; half < HALVES; half++)
        copy_box(stage.weights[half * OUTPUTS], weight, 128 * step, half * channels + channel, landed, policy);
}

// Both kernels end a sum with these two, which leave the compiler no choice of where to round.
INLINE float scaled(float sum, float token_scale, float channel_scale, float bias, bool biased) {
    return SCALED ? fmaf(sum * token_scale, channel_scale, bias) : biased ? sum + bias : sum;
}
INLINE float result(const float (&values)[HALVES][4], int i) {
    const float first = values[0][i];
    return GATED ? __fdividef(first, __fadd_rn(1, __expf(-first))) * values[HALVES - 1][i] : first;
}

#if !FP4

constexpr float GAIN = 1;

// Four warps take 64 tokens. With fewer, the rest of their rows are whatever follows in memory, and are dropped.
struct Sums {
    static constexpr int LAG = 1;  // stages that are still being read when `add` returns
    float sums[CHANNELS / 2] = {};

    INLINE void add(const Stage& stage, const BlockScales&, int) {
        const u64 x = describe(stage.x[0][warp() / 4 * 64]), weights = describe(stage.weights);
        pin(sums);
        begin_products();
#pragma unroll
        for (int piece = 0; piece < 8; piece += 2) WGMMA(sums, x + piece, weights + piece);
        end_products();
        wait_for_products<LAG>();
    }

    INLINE void finish() { wait_for_products<0>(), pin(sums); }

    INLINE void write(Parts& parts) const {
#pragma unroll
        for (int i = 0; i < CHANNELS / 4; i++) {
            const int token = 16 * warp() + group() + i % 2 * 8, channel = i / 2 * 8 + 2 * place();
            if (token < TOKENS) *(float2*)&parts[0][token][channel] = {sums[2 * i], sums[2 * i + 1]};
        }
    }
};

#else

constexpr float GAIN = 128;

// Bits that are moved to the bottom of BF16's exponent make a tiny multiple of their value, subnormals included:
// a code over 2^126, or a scale over 2^120. Their product is exact, and short of the weight by GAIN.
INLINE u32 expand_scale(u32 e4m3) { return times(times(e4m3 * 0x00100010, 0x7B807B80), 0x7B007B00); }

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

#endif
