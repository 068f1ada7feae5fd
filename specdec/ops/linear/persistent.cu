// x times the transpose of a weight, for passes that are bound by arithmetic. It gives the bits of kernel.cu.
//
// A block stays on its processor and takes one tile after another, so the ring fills for the next tile while the last
// one's results leave. It sums the SPLITS parts of the depth in turn, and adds them up in the order of a cluster.
// A PAIR of blocks has the same channels, and each fetches half of the weights for both.

constexpr int THREADS = 32 * WARPS;  // the fetching warp comes after those
constexpr int WIDTH = OUTPUTS / PASSES;  // of the results that leave at once
constexpr bool BOXED = WIDTH % 64 == 0;  // then they leave as swizzled boxes of [16, 64], which is faster than by rows
constexpr int BAND = 2048 / (PAIR * TOKENS);  // so many tiles of x stay in the L2 cache while they meet all channels

struct Shared {
    Stage stages[STAGES];
    bf16 results[TOKENS][WIDTH | 8];  // an odd number of 16 bytes spreads a column over the banks
    Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES >= 2 && WIDTH % 8 == 0);

struct Tile { int token, channel; };

struct Tiles {
    int along, across, channels;

    INLINE Tiles(int rows, int channels)
        : along((rows - 1) / (PAIR * TOKENS) + 1), across((channels - 1) / OUTPUTS + 1), channels(channels) {}

    INLINE int count() const { return PAIR * along * across; }

    // The last channels' tile overlaps the one before, so that every tile is whole.
    INLINE Tile operator[](int index) const {
        const int first = index / PAIR / (BAND * across) * BAND, height = min(BAND, along - first);
        const int within = index / PAIR - first * across;
        return {((first + within % height) * PAIR + index % PAIR) * TOKENS,
                min(within / height * OUTPUTS, channels - OUTPUTS)};
    }
};

INLINE void fetch(Shared& shared, const Tiles& tiles, int steps, const TensorMap& x, const TensorMap& weight) {
    const u64 policy = tiles.along == 1 ? READ_ONCE : KEEP;
    const auto fetch_weights = [&](const Tile& tile, int step, int s) {
        Barrier& full = shared.full[s];
        full.expect(sizeof(Stage));
        if (PAIR == 1) return copy_weights(shared.stages[s], weight, step, tile.channel, tiles.channels, full, policy);
        const int half = blockIdx.x % 2, row = tile.channel + half * (GATED ? tiles.channels : CHANNELS / 2);
        copy_box_to_pair(shared.stages[s].weights[half * CHANNELS / 2], weight, 128 * step, row, full, policy);
    };

    const int early = min(STAGES, steps);
#pragma unroll 1
    for (int n = 0; n < early; n++) fetch_weights(tiles[blockIdx.x], n, n);
    wait_for_inputs();
    u32 n = 0;
#pragma unroll 1
    for (int index = blockIdx.x; index < tiles.count(); index += gridDim.x) {
        const Tile tile = tiles[index];
#pragma unroll 1
        for (int step = 0; step < steps; step++, n++) {
            if (n >= STAGES) shared.empty[n % STAGES].wait(n / STAGES - 1);
            if (n >= early) fetch_weights(tile, step, n % STAGES);
            copy_box(shared.stages[n % STAGES].x, x, 128 * step, tile.token, shared.full[n % STAGES]);
        }
    }
}

// `n` counts the block's stages.
INLINE Sums multiply(Shared& shared, u32& n, int steps) {
    const auto release = [&] {
        Barrier& empty = shared.empty[(n - 1) % STAGES];
        if (lane() < PAIR) PAIR == 1 ? empty.arrive() : arrive_in(lane(), empty);
    };
    Sums sums;
#pragma unroll 1
    for (int step = 0; step < steps; step++, n++) {
        shared.full[n % STAGES].wait(n / STAGES);
        sums.add(shared.stages[n % STAGES], {}, step);
        if (step > 0) release();
    }
    sums.finish();
    release();
    return sums;
}

// A warp has 16 tokens. It lays their results out in shared memory, from where the copy engine takes them.
INLINE void store(Shared& shared, const Tile& tile, const Sums& total, const float (&token_scales)[2],
                  const float* channel_scales, const bf16* bias, bf16* out, const TensorMap& boxes, int rows,
                  int channels) {
    const int top = 16 * __shfl_sync(0xffffffffu, warp(), 0), row = top + lane() % 16;
    bf16* own_boxes = shared.results[0] + top * WIDTH;
#pragma unroll
    for (int first = 0; first < OUTPUTS; first += WIDTH) {
        u32 pairs[WIDTH / 8][2];
#pragma unroll
        for (int column = first; column < first + WIDTH; column += 8) {
            float values[HALVES][4];
#pragma unroll
            for (int half = 0; half < HALVES; half++) {
                const int at = half * channels + tile.channel + column + 2 * place();
                const float2 scale = SCALED ? __ldg((const float2*)(channel_scales + at)) : float2{1, 1};
                const u32 added = bias ? __ldg((const u32*)(bias + at)) : 0;
                const float* sums = &total.sums[(half * OUTPUTS + column) / 2];
#pragma unroll
                for (int i = 0; i < 4; i += 2) {
                    values[half][i] = scaled(sums[i], token_scales[i / 2], scale.x, first_of(added), bias);
                    values[half][i + 1] = scaled(sums[i + 1], token_scales[i / 2], scale.y, second_of(added), bias);
                }
            }
#pragma unroll
            for (int i = 0; i < 2; i++)
                pairs[(column - first) / 8][i] = pack(result(values, 2 * i), result(values, 2 * i + 1));
        }
        wait_for_rows_to_leave(), __syncwarp();
#pragma unroll
        for (int i = 0; i < WIDTH / 8; i++) {
            bf16* in_box = own_boxes + i / 8 * 1024 + row % 16 * 64 + (i % 8 ^ row % 8) * 8;
            store_fragments(BOXED ? in_box : &shared.results[row][8 * i], pairs[i]);
        }
        publish_to_copies(), __syncwarp();
        if (elected()) {
            bf16* corner = out + (i64)(tile.token + top) * channels + tile.channel + first;
#pragma unroll
            for (int i = 0; i < (BOXED ? WIDTH / 64 : 16); i++)
                if (BOXED) send_box(boxes, 2 * (tile.channel + first + 64 * i), tile.token + top, own_boxes + i * 1024);
                else if (tile.token + top + i < rows)
                    send_row(corner + i * channels, shared.results[top + i], 2 * WIDTH);
            end_rows();
        }
    }
}

// The arguments are those of kernel.cu, with a map of `out`.
extern "C" __global__ void CLUSTERED __launch_bounds__(BLOCK_THREADS, 1) linear(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
    const __grid_constant__ TensorMap boxes, const u8*,
    const float* token_scales, const float* channel_scales, const bf16* bias, bf16* out, i64 rows, i64 channels,
    i64 steps) {
    Shared& shared = *(Shared*)shared_memory;
    const Tiles tiles(rows, channels);
    constexpr bool LENDS = BLOCK_THREADS == THREADS + 128;  // whether idle warps give their registers to the others
    if (threadIdx.x == THREADS) prefetch_map(weight), prefetch_map(x);
    if (threadIdx.x < STAGES) shared.full[threadIdx.x].start(1), shared.empty[threadIdx.x].start(PAIR * WARPS);
    publish_barriers();
    if (PAIR == 1) __syncthreads();
    else arrive_in_cluster<true>(), wait_for_cluster();

    if (__shfl_sync(0xffffffffu, warp(), 0) >= WARPS) {
        if (LENDS) lower_registers<40>();
        if (threadIdx.x == THREADS) fetch(shared, tiles, steps, x, weight);
        __syncwarp();
    } else {
        if (LENDS) raise_registers<232>();
        wait_for_inputs();
        launch_next();
        u32 n = 0;
#pragma unroll 1
        for (int index = blockIdx.x; index < tiles.count(); index += gridDim.x) {
            const Tile tile = tiles[index];
            float own[2] = {1, 1};
            if (SCALED) {
                for (int i = 0; i < 2; i++)
                    own[i] = token_scales[min(tile.token + 16 * warp() + group() + 8 * i, (int)rows - 1)];
                const int at = warp() % HALVES * channels + tile.channel + 8 * lane();
                if (8 * lane() < OUTPUTS) prefetch(channel_scales + at);
            }
            Sums total = multiply(shared, n, (int)steps / SPLITS);
#pragma unroll 1
            for (int split = 1; split < SPLITS; split++) {
                const Sums part = multiply(shared, n, (split + 1) * (int)steps / SPLITS - split * (int)steps / SPLITS);
#pragma unroll
                for (int i = 0; i < CHANNELS / 2; i++) total.sums[i] += part.sums[i];
            }
            // Written twice, so that the code without a bias has no trace of one.
            if (bias) store(shared, tile, total, own, channel_scales, bias, out, boxes, rows, channels);
            else store(shared, tile, total, own, channel_scales, nullptr, out, boxes, rows, channels);
        }
        wait_for_rows_to_land();
    }
    if (PAIR > 1) arrive_in_cluster<false>(), wait_for_cluster();  // the other may still release stages here
}
