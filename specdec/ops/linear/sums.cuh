// A tile's sums, for operands that the tensor cores take as they are.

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
