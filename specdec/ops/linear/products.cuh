// What kernel.cu and persistent.cu share: a stage, and how a sum ends.

extern __shared__ __align__(1024) char shared_memory[];

INLINE int team() { return TEAMS == 1 ? 0 : warp() / (WARPS / TEAMS); }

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
