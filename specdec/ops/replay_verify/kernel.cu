// ReplaySSM's verify pass in BF16. reference.py states the contract, and cuda.py defines the sizes.
//
// A block serves one value head of one row, and each of its warps 32 columns of V. The checkpoint streams past in
// slabs of 16 rows of K. Each slab is brought up to date from the ring, written back if the row flushes, and
// multiplied by the window's k and q, so a flush costs only its stores. Meanwhile the window's q, k and v are
// convolved in shared memory.
//
// k and q stay as they came, which BF16 holds exactly. Their norms go into the scales of each token instead:
// with r = 1 / |k|, and u standing for the ring's update r u,
//     u_t + beta r^2 sum over s before t of exp(c_t - c_s) (k_t . k_s) u_s = beta r v_t - beta r^2 exp(c_t) S'k_t

// Lane t holds token t of the window. Past its end, q, k and v are finite, and the gates those of the last token.
struct Token {
    u32 mask;  // bit s is set where s is t or comes before it
    float beta, total;  // c_t, the sum of g over the mask
};

// Swizzled, so that neither whole rows nor tiles meet a bank twice.
INLINE float4& slab_cell(Slab& slab, int row, int column) { return slab[row][column ^ (row & 6)]; }

// `source` and `target` are the lane's own 16 bytes among the slab's first four rows.
INLINE void fetch_slab(Slab& slab, const float* source) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int row = 4 * i + lane() / 8, column = lane() % 8;
        copy_async<16>(&slab_cell(slab, row, column), source + 4 * i * V);
    }
}

// Goes back through the slab, from where neighbouring lanes can write whole lines.
INLINE void store_slab(float* target, Slab& slab, const Tile& tile) {
#pragma unroll
    for (int e = 0; e < 4; e++)
        slab_cell(slab, tile_row(e), group()) = {tile.x[e][0], tile.x[e][1], tile.x[e][2], tile.x[e][3]};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int row = 4 * i + lane() / 8, column = lane() % 8;
        *(float4*)(target + 4 * i * V) = slab_cell(slab, row, column);
    }
}

// Shares out rows of LENGTH among the block's threads, 16 bytes at a time.
template <int LENGTH, typename Visit>
INLINE void for_each_piece(int rows, Visit visit) {
#pragma unroll 1
    for (u32 piece = threadIdx.x; piece < rows * (LENGTH / 8u); piece += THREADS)
        visit(piece / (LENGTH / 8), piece % (LENGTH / 8) * 8);
}

INLINE const void* word_of(const bf16* value) { return (const void*)((u64)value & ~3ull); }
INLINE float from_word(u32 word, const bf16* value) { return (u64)value & 2 ? second_of(word) : first_of(word); }

// `a` and `b` are where the lane's token has its own.
INLINE Token read_token(const Shared& shared, const bf16* a, const bf16* b, int width) {
    const int t = min(lane(), width - 1);
    const float x = from_word(shared.a[t], a) + shared.dt_bias;
    const float g = -expf(shared.a_log) * (fmaxf(x, 0.f) + log1pf(expf(-fabsf(x))));
    Token token = {TREE ? shared.masks[t] : (2u << t) - 1, sigmoid(from_word(shared.b[t], b))};
#pragma unroll
    for (int s = 0; s < T; s++) {
        const float other = from_lane(g, s);
        token.total += token.mask >> s & 1 ? other : 0.f;
    }
    return token;
}

// One warp writes the weights of the earlier tokens' updates in each token's update (for keys) or output.
INLINE void relate_tokens(Shared& shared, bool for_keys, const Token& token) {
    const Line* window = shared.lines + REACH;
    WindowMatrix& matrix = for_keys ? shared.inverse : shared.scores;
#pragma unroll
    for (int i = 0; i < TILES; i++) {
        float own[2][4] = {}, products[TILES][2][4] = {};
#pragma unroll
        for (int dim = 0; dim < K; dim += 16) {
            const Matrix x = load_matrix(window, 16 * i, (for_keys ? K_AT : Q_AT) + dim);
            add_gram(own, x, x);
#pragma unroll
            for (int j = 0; j <= i; j++) add_gram(products[j], x, load_matrix(window, 16 * j, K_AT + dim));
        }
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const int t = 16 * i + 8 * h + group();
            const float square = from_lane(group() % 2 ? own[h][2 * h + 1] : own[h][2 * h], 4 * group() + group() / 2);
            const float norm = rsqrtf(square + NORM_EPS), beta = from_lane(token.beta, t);
            const float scale = norm * (for_keys ? beta * norm : Q_SCALE), total = from_lane(token.total, t);
            const u32 mask = from_lane(token.mask, t);
            if (place() == 0) (for_keys ? shared.k_scale : shared.q_scale)[t] = scale * __expf(total);
            if (place() == 0 && for_keys) shared.v_scale[t] = beta * norm;
#pragma unroll
            for (int n = 0; n < 4 * (i + 1); n++) {
                const int s = n / 4 * 16 + tile_row(n % 4);
                const float decay = __expf(fminf(total - from_lane(token.total, s), 0.f));
                matrix[t][s] = (mask >> s & 1 ? scale : 0.f) * decay * products[n / 4][h][n % 4];
            }
        }
    }
}

// One warp inverts I + the part of `matrix` below its diagonal, a column per lane. Substitution stays accurate
// when keys are alike, where a power series cancels, and it is over before the checkpoint has arrived.
INLINE void invert(WindowMatrix& matrix) {
    float column[T];
    __syncwarp();
#pragma unroll
    for (int t = 0; t < T; t++) {
        column[t] = t == lane();
#pragma unroll
        for (int s = 0; s < t; s++) column[t] -= matrix[t][s] * column[s];
    }
    __syncwarp();
#pragma unroll
    for (int t = 0; t < T; t++)
        if (lane() < T) matrix[t][lane()] = column[t];
}

// What the ring's entries have done to a warp's columns of the state since the checkpoint.
struct Replay {
    int count;
    float total, decay;
    SplitTile updates[RING_TILES] = {};

    INLINE Replay(const Shared& shared, const uint2 (&packed)[RING_TILES][4], int count) : count(count) {
        total = shared.ring_totals[max(count - 1, 0)], decay = expf(total);
#pragma unroll
        for (int j = 0; j < RING_TILES; j++) {
            if (j > 0 && 16 * j >= count) continue;
            Tile tile;
#pragma unroll
            for (int e = 0; e < 4; e++)
                unpack_row(tile.x[e], packed[j][e], __expf(total - shared.ring_totals[16 * j + tile_row(e)]));
            updates[j] = split(tile);
        }
    }

    // To slab n.
    INLINE Tile added(const Shared& shared, int n) const {
        Tile state = {};
#pragma unroll
        for (int j = 0; j < RING_TILES; j++)
            if (j == 0 || 16 * j < count)
                add_product(state, load_matrix<true>(shared.ring_keys, 16 * j, 16 * n), updates[j]);
        return state;
    }

    INLINE void add_checkpoint(float (&row)[4], float4 old) const {
        row[0] += decay * old.x, row[1] += decay * old.y, row[2] += decay * old.z, row[3] += decay * old.w;
    }
};

// Without CONVOLVES, `taps` and `history` are not used.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) replay_verify(
    const bf16* qkv, const bf16* a, const bf16* b, const float* a_log, const float* dt_bias, i64 qkv_stride,
    i64 a_stride, i64 b_stride, const bf16* taps, bf16* history, float* checkpoint, bf16* keys, bf16* updates,
    float* totals, const i64* folded, const i64* slots, const i64* starts, const i64* ancestors, bf16* out,
    i64 tokens) {
    Shared& shared = *(Shared*)shared_memory;
    Line* const window = shared.lines + REACH;
    const int part = blockIdx.x, head = blockIdx.y, row = blockIdx.z, key_head = head / GROUP, width = tokens;
    const int warp = from_lane<int>(threadIdx.x / 32, 0), column = 32 * warp + 4 * group(), first_token = row * width;
    const int piece = threadIdx.x % PIECES * 8, channel = channel_of(piece);
    const bool writes_keys = part == 0 && head % GROUP == 0;  // of the blocks that share them
    Slab* const stages = (Slab*)(&shared + 1) + warp * STAGES;
    launch_next(), wait_for_inputs();

    // Every load is started before any is used; first those that need no slot. The longer loops stay rolled, for within
    // straight code the assembler reorders loads, and stalls on one before it has started the next.
    const u32 slot = slots[row], start = starts[row], own_token = first_token + min(lane(), width - 1);
    qkv += first_token * qkv_stride + channel, a += own_token * a_stride + head, b += own_token * b_stride + head;
    for_own_lines<T>([&](u32 t) {
        copy_async<16>(&window[t][piece], qkv + min(t, width - 1u) * (u32)qkv_stride, t < width);
    });
    if (threadIdx.x < width) {
        copy_async<4>(&shared.a[lane()], word_of(a));
        copy_async<4>(&shared.b[lane()], word_of(b));
        if (TREE) copy_async<4>(&shared.masks[lane()], ancestors + own_token);
    }
    if (threadIdx.x == 0) copy_async<4>(&shared.a_log, a_log + head), copy_async<4>(&shared.dt_bias, dt_bias + head);
    if (CONVOLVES)
        for_own_lines<TAPS>([&](int i) {
            copy_async<16>(&shared.taps[piece / 2][0] + 4 * i, taps + (channel * TAPS + 8 * i));
        });

    const u32 cursor = folded[slot], owner = slot * HEADS + head;
    if (CONVOLVES) {
        history += (i64)slot * HISTORY * CHANNELS;
        for_own_lines<REACH>([&](int i) {
            const u32 entry = (start + HISTORY - REACH + i) % HISTORY;
            copy_async<16>(&shared.lines[i][piece], history + (entry * CHANNELS + channel), start + i >= REACH);
        });
    }
    end_copy_group();

    // No slab can be used without the ring, so only a few go ahead of it: enough to keep the memory busy.
    checkpoint += (i64)owner * K * V + (part * COLUMNS + 32 * warp + lane() / 8 * V + lane() % 8 * 4);
#pragma unroll 1
    for (int n = 0; n < EARLY_STAGES; n++) fetch_slab(stages[n], checkpoint + n * 16 * V);

    const int count = max(0, min((int)(start - cursor), CAPACITY)), entries = max(16, (count + 15) / 16 * 16);
    const u32 oldest = cursor % RING, next = start % RING;
    const bool flushes = count > FLUSH_AFTER;
    keys += (i64)(slot * KEY_HEADS + key_head) * RING * K;
    updates += (i64)owner * RING * V + (part * COLUMNS + column);
    totals += (i64)owner * RING;
    const auto entry = [&](u32 j) { return wrap(oldest + min(j, (u32)count)); };
    if (threadIdx.x < entries)
        copy_async<4>(&shared.ring_totals[threadIdx.x], totals + entry(threadIdx.x), threadIdx.x < count);
    for_each_piece<K>(entries, [&](u32 j, u32 dim) {
        copy_async<16>(&shared.ring_keys[j][dim], keys + (entry(j) * K + dim), j < count);
    });
    uint2 ring_updates[RING_TILES][4] = {};
#pragma unroll
    for (int n = 0; n < 4 * RING_TILES; n++) {
        const int j = n / 4 * 16 + tile_row(n % 4);
        if (j < count) ring_updates[n / 4][n % 4] = *(const uint2*)(updates + entry(j) * V);
    }

    // One group of copies stands for each slab. The first also holds the ring and all the early slabs.
    // Slabs that have no stage yet are not prefetched into L2, which is slower on an H200.
#pragma unroll 1
    for (int n = 0; n < STAGES; n++) {
        if (n >= EARLY_STAGES) fetch_slab(stages[n], checkpoint + n * 16 * V);
        end_copy_group();
    }

    wait_for_copies<STAGES>();
    __syncthreads();
    if (CONVOLVES) {  // q and k first, so that the later warps can take v while the first two relate the tokens
#pragma unroll 1
        for (int pair = threadIdx.x; pair < V_AT / 2; pair += THREADS)
            convolve(shared, pair, width, history, start, writes_keys ? width : 0);
        __syncthreads();
        if (warp >= WARPS / 2) convolve(shared, (V_AT - THREADS) / 2 + threadIdx.x, width, history, start, width);
    }
    Token token = {};
    if (warp < 2) {
        token = read_token(shared, a, b, width);
        relate_tokens(shared, warp == 0, token);
        if (warp == 0) invert(shared.inverse);
    }
    wait_for_copies<STAGES - 1>();
    __syncthreads();

    const Replay replay(shared, ring_updates, count);
    Tile recalled[TILES] = {}, output[TILES] = {};  // S'k and S'q
#pragma unroll 1
    for (int n = 0; n < SLABS; n++) {
        Tile state = replay.added(shared, n);
        Matrix k[TILES], q[TILES];
#pragma unroll
        for (int i = 0; i < TILES; i++)
            k[i] = load_matrix(window, 16 * i, K_AT + 16 * n), q[i] = load_matrix(window, 16 * i, Q_AT + 16 * n);

        Slab& slab = stages[n % STAGES];
        wait_for_copies<STAGES - 1>();
        __syncwarp();
#pragma unroll
        for (int e = 0; e < 4; e++) replay.add_checkpoint(state.x[e], slab_cell(slab, tile_row(e), group()));
        const SplitTile parts = split(state);
#pragma unroll
        for (int i = 0; i < TILES; i++) add_product(recalled[i], k[i], parts), add_product(output[i], q[i], parts);
        if (flushes) store_slab(checkpoint + n * 16 * V, slab, state);
        __syncwarp();
        if (n + STAGES < SLABS) fetch_slab(slab, checkpoint + (n + STAGES) * 16 * V);
        end_copy_group();
    }

    out += ((i64)first_token * HEADS + head) * V + (part * COLUMNS + column);
    SplitTile surprise[TILES], fresh[TILES];
#pragma unroll
    for (int i = 0; i < TILES; i++) {
        Tile tile, u = {};
#pragma unroll
        for (int e = 0; e < 4; e++) {
            const int t = 16 * i + tile_row(e);
            unpack_row(tile.x[e], *(const uint2*)&window[t][V_AT + column], shared.v_scale[t]);
#pragma unroll
            for (int c = 0; c < 4; c++)
                tile.x[e][c] -= shared.k_scale[t] * recalled[i].x[e][c], output[i].x[e][c] *= shared.q_scale[t];
        }
        surprise[i] = split(tile);
#pragma unroll
        for (int j = 0; j <= i; j++) add_product(u, load_split_matrix(shared.inverse, 16 * i, 16 * j), surprise[j]);
        fresh[i] = split(u);
#pragma unroll
        for (int j = 0; j <= i; j++) add_product(output[i], load_split_matrix(shared.scores, 16 * i, 16 * j), fresh[j]);
#pragma unroll
        for (int e = 0; e < 4; e++) {
            const int t = 16 * i + tile_row(e);
            if (t >= width) continue;
            store_row(updates + wrap(next + t) * V, u.x[e]);
            store_row(out + t * HEADS * V, output[i].x[e]);
        }
    }
    if (part == 0 && warp == 0 && lane() < width)
        totals[wrap(next + lane())] = token.total + (flushes ? 0.f : replay.total);
    if (writes_keys)
        for_each_piece<K>(width, [&](u32 t, u32 dim) {
            *(uint4*)(keys + (wrap(next + t) * K + dim)) = *(const uint4*)&window[t][K_AT + dim];
        });
}
