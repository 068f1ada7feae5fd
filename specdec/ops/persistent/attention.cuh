// A cluster that has one query head in every layer. It makes its own copy of the new keys and values.
//
// The cached keys are dealt out in blocks, to the first eight warps of every rank. The last warp of the rank KEEPER
// has the window's own keys, which are one more block.

constexpr int KEEPER = RANKS - 1;

// A warp's share of the cached keys: one block in each round.
struct History {
    const i64* pages;
    int length, rounds;

    INLINE History(const Pass& pass) {
        constexpr int ROUND = RANKS * RANKS * KEYS;
        pages = pass.page_table + pass.slots[0] * pass.pages_per_slot, length = pass.starts[0];
        rounds = warp() < RANKS ? (length - first_key(0) + ROUND - 1) / ROUND : 0;
    }

    INLINE int first_key(int round) const { return ((round * RANKS + warp()) * RANKS + rank()) * KEYS; }
    INLINE u32 visible(int round) const { return ALL_LANES >> max(0, first_key(round) + KEYS - length); }

    // The last key fills up the last block: what lies beyond it may be NaN, which no mask would hide.
    INLINE void fetch(const Pass& pass, KeyBlock& block, int layer, int round) const {
        const int index = min(first_key(round) + lane(), length - 1), shift = pass.page_shift;
        const int own_cell = ((int)pages[index >> shift] << shift) + (index & ((1 << shift) - 1));
#pragma unroll
        for (int i = 0; i < KEYS; i += 4) {
            const int key = i + lane() / 8, channel = lane() % 8 * 8, cell = __shfl_sync(ALL_LANES, own_cell, key);
            copy_16_bytes(&block.keys[key][channel], pass.entry(layer, false, cell) + channel);
            copy_16_bytes(&block.values[key][channel], pass.entry(layer, true, cell) + channel);
        }
    }

    INLINE void fetch_ahead(const Pass& pass, Shared& shared, int layer) const {
#pragma unroll 1
        for (int round = 0; round < min(rounds, SLOTS); round++)
            fetch(pass, shared.cached[warp()][round], layer, round);
    }

    // Rounds that have no slot of their own take turns in the last.
    INLINE const KeyBlock& block(const Pass& pass, Shared& shared, int layer, int tile, int round) const {
        KeyBlock& slot = shared.cached[warp()][min(round, SLOTS - 1)];
        if (rounds > SLOTS && round >= (tile == 0 ? SLOTS : SLOTS - 1)) {
            __syncwarp();
            fetch(pass, slot, layer, round), wait_for_own_copies();
            __syncwarp();
        }
        return slot;
    }
};

// The first of the two channels of a head that a lane finishes. The rotation pairs them with those of lane ^ 2.
INLINE int head_channel() { return pair() / 2 * (DIM / 2) + 4 * rank() + pair() % 2 * 2; }

// What a lane needs to know of its two tokens. It is read before the wait for the tile.
struct Tokens {
    int tile;
    float2 cos[2], sin[2];
    int cells[2];
    u32 ancestors[2];

    INLINE Tokens(const Pass& pass, int tile) : tile(tile) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int token = pass.token(tile, half);
            const float* turns = pass.rotation + token * DIM + head_channel() % (DIM / 2);
            cos[half] = *(const float2*)turns, sin[half] = *(const float2*)(turns + DIM / 2);
            cells[half] = pass.cells[token];
            ancestors[half] = pass.ancestors ? pass.ancestors[token] : (2u << token) - 1;
        }
    }

    INLINE float4 rotate(float4 x) const {
        const float2 sign = pair() < 2 ? float2{-1, -1} : float2{1, 1};
        const float2 upper = float2{x.x, x.y} * cos[0] + across({x.x, x.y}, 2) * sign * sin[0];
        const float2 lower = float2{x.z, x.w} * cos[1] + across({x.z, x.w}, 2) * sign * sin[1];
        return {upper.x, upper.y, lower.x, lower.y};
    }
};

// Warps 0, 1 and 2 finish this rank's channels of the query, the key and the value.
INLINE void finish_qkv(const Pass& pass, Shared& shared, const Tokens& tokens, int layer) {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < RANKS; i++) sum = sum + widen(shared.qkv[warp()][i][lane()]);
    sum = sum * norm_scale(shared);
    const bool is_value = warp() == 2;
    const uint2 x = narrow(is_value ? sum : tokens.rotate(sum));
    const int channel = head_channel();
    if (warp() == 0) return broadcast(&shared.q[channel / 8][4 * row() + channel % 8 / 2], x, shared.activated);

    auto& window = is_value ? shared.window.values : shared.window.keys;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const u32 word = half ? x.y : x.x;
        send(KEEPER, &window[TILE * tokens.tile + 8 * half + row()][channel], word, shared.activated);
        if (cluster() % (HEADS / KV_HEADS) == 0 && pass.is_real(tokens.tile, half))
            *(u32*)(pass.entry(layer, is_value, tokens.cells[half]) + channel) = word;
    }
}

INLINE void attend_in_warp(const Pass& pass, Shared& shared, const History& history, const Tokens& tokens, int layer) {
    Softmax softmax = {{LOWEST_TOP, LOWEST_TOP}, {}};
    float4 out[DIM / 8] = {};
    const bool has_window = warp() == RANKS && rank() == KEEPER;
#pragma unroll 1
    for (int round = 0; round < history.rounds + has_window; round++) {
        const KeyBlock& block = has_window ? shared.window : history.block(pass, shared, layer, tokens.tile, round);
        const u32 cached = history.visible(round);
        const uint2 visible = has_window ? uint2{tokens.ancestors[0], tokens.ancestors[1]} : uint2{cached, cached};
        attend(block, shared.q, visible, softmax, out);
    }
#pragma unroll
    for (int n = 0; n < DIM / 8; n++) shared.warp_out[n][warp()][lane()] = narrow(out[n]);
    if (pair() == 0) shared.warp_softmax[warp()][row()] = softmax;
}

// Warp n merges fragment n over the block's warps, and rank n then merges it over the cluster.
INLINE void merge_warps(Shared& shared) {
    Softmax softmax;
    const float4 out = merge(shared.warp_out[warp()], shared.warp_softmax, softmax);
    send(warp(), &shared.rank_out[rank()][lane()], narrow(out), shared.attended);
    if (pair() == 0)
        send(warp(), &shared.rank_softmax[rank()][row()], bits(softmax.top), bits(softmax.sum), shared.attended);
}

INLINE void merge_ranks(Shared& shared) {
    Softmax softmax;
    const float4 out = merge(shared.rank_out, shared.rank_softmax, softmax);
    const float2 scale = {__fdividef(1, softmax.sum.x), __fdividef(1, softmax.sum.y)};
    broadcast(&shared.out[rank()][lane()], narrow(out * scale), shared.merged);
}

INLINE float4 embeddings_of(const Pass& pass, int tile) {
    const u32* own = pass.embeddings + own_word();
    return widen({own[pass.token(tile, 0) * HIDDEN / 2], own[pass.token(tile, 1) * HIDDEN / 2]});
}

INLINE void run_attention(const Pass& pass, Shared& shared) {
    constexpr int STORES_FEATURES = 1, POSTS_RESIDUAL = 2;  // clusters that write no keys
    Weights<3, DIM / 8> weights;
    weights.load(pass.attention_weights, blockIdx.x);
    launch_next(), wait_for_inputs();
    const History history(pass);
    history.fetch_ahead(pass, shared, 0);
    u32 phase = 0;
#pragma unroll 1
    for (int layer = 0; layer < LAYERS; layer++) {
        const int place = layer > 0 && cluster() == STORES_FEATURES ? pass.feature_places[layer - 1] : -1;
#pragma unroll 1
        for (int tile = 0; tile < pass.tiles(); tile++, phase++) {
            const Tokens tokens(pass, tile);
            if (threadIdx.x == 0) {
                shared.projected.expect(sizeof(shared.qkv) + sizeof(shared.rank_squares));
                shared.activated.expect(sizeof(shared.q) * (rank() == KEEPER ? 3 : 1));
                shared.attended.expect(sizeof(shared.rank_out) + sizeof(shared.rank_softmax));
                shared.merged.expect(sizeof(shared.out));
            }
            Mail& mail = pass.mail[tile];
            const float4 residual = layer ? collect<GROUPS>(mail.from_mlp, layer - 1) : embeddings_of(pass, tile);
            if (cluster() == POSTS_RESIDUAL) post_residual(mail.from_attention, layer, residual);
            store_feature(pass, place, tile, residual);
            begin_norm(shared, residual, weights.norm(), shared.projected);
            if (warp() < RANKS) {
                float4 sums[3];
                weights.first(sums, shared.x);
#pragma unroll
                for (int i = 0; i < 3; i++)
                    send(warp(), &shared.qkv[i][rank()][lane()], narrow(sums[i]), shared.projected);
            }
            if (warp() < 3) {
                wait(shared.projected, phase);
                finish_qkv(pass, shared, tokens, layer);
            }
            wait_for_own_copies(), __syncwarp();
            wait(shared.activated, phase);
            attend_in_warp(pass, shared, history, tokens, layer);
            __syncthreads();
            if (warp() < RANKS) merge_warps(shared);
            if (warp() == 0) {
                wait(shared.attended, phase);
                merge_ranks(shared);
            }
            wait(shared.merged, phase);
            post_part(mail.from_attention, cluster(), layer, weights.second(shared.out));
        }
        if (layer + 1 < LAYERS) {
            if (pass.tiles() == 1) let_mail_pass(1400);  // with two, the first is already waiting
            weights.load(pass.attention_weights, (layer + 1) * HEADS * RANKS + blockIdx.x);
            history.fetch_ahead(pass, shared, layer + 1);
        }
    }
}
