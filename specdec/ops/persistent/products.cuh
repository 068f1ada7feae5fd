// Attention and the MLP both have a norm, a first product that reads the hidden state, and a second that adds to it.
// A warp has one fragment of that state, so a rank has an eighth of the first's depth and of the second's channels.

// In registers, as layout.py packs them. FIRST counts the fragments that a rank finishes, and SECOND the depth's.
template <int FIRST, int SECOND>
struct Weights {
    static constexpr int LOADS = (SECOND + 1 + FIRST * WARPS + 3) / 4;
    u32 words[4 * LOADS];

    INLINE void load(const uint4* all, int block) {
        const uint4* own = all + ((i64)block * WARPS + warp()) * LOADS * 32 + lane();
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (4 * i <= SECOND || warp() < RANKS) load_once(words + 4 * i, own + 32 * i);
    }

    INLINE u32 norm() const { return words[SECOND]; }

    // This rank's terms of the sums that the rank with this warp's number finishes.
    INLINE void first(float4 (&sums)[FIRST], const Fragment (&x)[WARPS]) const {
        const auto block = [&](int n, int k) { return words[SECOND + 1 + n * WARPS + k]; };
#pragma unroll
        for (int n = 0; n < FIRST; n++) sums[n] = {}, mma(sums[n], x[0][lane()], block(n, 0));
#pragma unroll
        for (int k = 1; k < WARPS; k += 2)
#pragma unroll
            for (int n = 0; n < FIRST; n++) mma(sums[n], x[k][lane()], x[k + 1][lane()], block(n, k), block(n, k + 1));
    }

    INLINE float4 second(const Fragment (&x)[SECOND]) const {
        float4 sums[4] = {};  // so that a product need not wait for the one before
#pragma unroll
        for (int k = 0; k < SECOND; k += 2)
            mma(sums[k / 2 % 4], x[k][lane()], x[k + 1][lane()], words[k], words[k + 1]);
        return (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
};

// The norm's division waits until after the first product, so that the squares can travel with its sums.
INLINE void begin_norm(Shared& shared, float4 x, u32 weight, Barrier& landed) {
    shared.x[warp()][lane()] = narrow(x * widen({weight, weight}));
    const float2 squares = token_sums(x * x);
    if (pair() == 0) shared.warp_squares[warp()][row()] = squares;
    __syncthreads();
    if (warp() < RANKS) return;
    float2 sum = {};
#pragma unroll
    for (int i = 0; i < WARPS; i++) sum = sum + shared.warp_squares[i][row()];
#pragma unroll
    for (int i = 0; i < RANKS; i += 4) send(i + pair(), &shared.rank_squares[rank()][row()], bits(sum), landed);
}

INLINE float2 norm_scale(const Shared& shared) {
    float2 sum = {};
#pragma unroll
    for (int i = 0; i < RANKS; i++) sum = sum + shared.rank_squares[i][row()];
    return {rsqrtf(sum.x * (1.f / HIDDEN) + EPS), rsqrtf(sum.y * (1.f / HIDDEN) + EPS)};
}

// This thread's two channels of the hidden state, in words.
INLINE int own_word() { return (rank() * WARPS + warp()) * 4 + pair(); }

INLINE void store_tile(const Pass& pass, u32* out, int stride, int tile, float4 x) {
    if (pass.is_real(tile, 0)) out[pass.token(tile, 0) * stride + own_word()] = pack(x.x, x.y);
    if (pass.is_real(tile, 1)) out[pass.token(tile, 1) * stride + own_word()] = pack(x.z, x.w);
}

INLINE void store_feature(const Pass& pass, int place, int tile, float4 x) {
    if (place >= 0) store_tile(pass, pass.features + place * HIDDEN / 2, pass.feature_count * HIDDEN / 2, tile, x);
}
