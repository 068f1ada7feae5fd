// Attention from a tile's queries to a block of keys, and the merging of such results. Scores are in powers of two.

constexpr float SCORE_SCALE = 1.4426950408889634f / 8, LOWEST_TOP = -1e30f;
static_assert(DIM == 8 * 8 && KEYS == 32);

INLINE float2 larger(float2 a, float2 b) { return {fmaxf(a.x, b.x), fmaxf(a.y, b.y)}; }
INLINE float2 decay(float2 from, float2 to) { return {exp2f(from.x - to.x), exp2f(from.y - to.y)}; }

// Bit k of `visible` is for key k. `out` is not yet divided by the softmax's sum.
INLINE void attend(const KeyBlock& block, const Fragment* q, uint2 visible, Softmax& softmax, float4 (&out)[DIM / 8]) {
    float4 scores[KEYS / 8] = {};
#pragma unroll
    for (int k = 0; k < DIM / 8; k += 4)
#pragma unroll
        for (int n = 0; n < KEYS / 8; n++) {
            u32 keys[4];
            load_blocks<false>(keys, &block.keys[8 * n + lane() % 8][8 * (k + lane() / 8)]);
            mma(scores[n], q[k][lane()], q[k + 1][lane()], keys[0], keys[1]);
            mma(scores[n], q[k + 2][lane()], q[k + 3][lane()], keys[2], keys[3]);
        }

    const auto masked = [](float score, u32 seen, int key) {
        return seen >> 2 * pair() & 1u << key ? score * SCORE_SCALE : 2 * LOWEST_TOP;
    };
    float2 top = softmax.top;
#pragma unroll
    for (int n = 0; n < KEYS / 8; n++) {
        float4& s = scores[n];
        s = {masked(s.x, visible.x, 8 * n), masked(s.y, visible.x, 8 * n + 1),
             masked(s.z, visible.y, 8 * n), masked(s.w, visible.y, 8 * n + 1)};
        top = larger(top, larger({s.x, s.z}, {s.y, s.w}));
    }
    top = larger(top, across(top, 1));
    top = larger(top, across(top, 2));

    float4 sum = {};
    uint2 shares[KEYS / 8];
#pragma unroll
    for (int n = 0; n < KEYS / 8; n++) {
        const float4 s = scores[n];
        const float4 share = {exp2f(s.x - top.x), exp2f(s.y - top.x), exp2f(s.z - top.y), exp2f(s.w - top.y)};
        sum = sum + share, shares[n] = narrow(share);
    }
    const float2 kept = decay(softmax.top, top);
    softmax = {top, softmax.sum * kept + token_sums(sum)};
#pragma unroll
    for (int n = 0; n < DIM / 8; n++) {
        u32 values[4];
        load_blocks<true>(values, &block.values[lane()][8 * n]);
        out[n] = out[n] * kept;
        mma(out[n], shares[0], shares[1], values[0], values[1]);
        mma(out[n], shares[2], shares[3], values[2], values[3]);
    }
}

// One fragment of the result over all the parts' keys.
template <int PARTS>
INLINE float4 merge(const Fragment (&outs)[PARTS], const Softmax (&parts)[PARTS][8], Softmax& whole) {
    whole = {parts[0][row()].top, {}};
#pragma unroll
    for (int i = 1; i < PARTS; i++) whole.top = larger(whole.top, parts[i][row()].top);
    float4 out = {};
#pragma unroll
    for (int i = 0; i < PARTS; i++) {
        const float2 share = decay(parts[i][row()].top, whole.top);
        whole.sum = whole.sum + parts[i][row()].sum * share;
        out = out + widen(outs[i][lane()]) * share;
    }
    return out;
}
