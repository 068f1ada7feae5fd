// x times the transpose of a weight, for steps that are bound by reading that weight. tiling.py defines the sizes.
//
// A block makes TOKENS by CHANNELS of the result. One thread streams the operands through a ring of stages, and WARPS
// warps multiply them, in TEAMS that take turns at the stages. Weights depend on no kernel, so the ring fills with them
// while the kernel before still runs.
// The SPLITS blocks of a cluster divide the depth, and add up their sums in a fixed order.

constexpr int THREADS = 32 * WARPS;  // the fetching warp comes after those

struct Shared {
    union {
        Stage stages[STAGES];
        Parts parts;
    };
    BlockScales block_scales;
    float token_scales[TOKENS];
    Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES >= 2);
static_assert(STAGES % TEAMS == 0 || STAGES >= STEPS, "a team sees every phase of the barriers that it waits on");

struct Tile {
    int split, token, channel, first_step, steps;

    INLINE Tile(int all_steps) {
        split = blockIdx.x % SPLITS, token = blockIdx.x / SPLITS * TOKENS, channel = blockIdx.y * OUTPUTS;
        first_step = split * all_steps / SPLITS, steps = (split + 1) * all_steps / SPLITS - first_step;
    }
};

INLINE void fetch(Shared& shared, const Tile& tile, int channels, const TensorMap& x, const TensorMap& weight) {
    const u64 policy = gridDim.x == SPLITS ? READ_ONCE : KEEP;
    const auto fetch_weights = [&](int n, int s) {
        shared.full[s].expect(sizeof(Stage));
        copy_weights(shared.stages[s], weight, tile.first_step + n, tile.channel, channels, shared.full[s], policy);
    };
    const auto fetch_x = [&](int n, int s) {
#pragma unroll
        for (int i = 0; i < LINES; i++)
            copy_box(shared.stages[s].x[i], x, 128 * (LINES * (tile.first_step + n) + i), tile.token, shared.full[s]);
    };

    const int early = min(STAGES, tile.steps);
#pragma unroll 1
    for (int n = 0; n < early; n++) fetch_weights(n, n);
    wait_for_inputs();
#pragma unroll 1
    for (int n = 0; n < early; n++) fetch_x(n, n);
#pragma unroll 1
    for (u32 n = early; n < tile.steps; n++) {
        shared.empty[n % STAGES].wait(n / STAGES - 1);
        fetch_weights(n, n % STAGES), fetch_x(n, n % STAGES);
    }
}

// All at once, since the copy engine is slow at rows of 16 bytes.
INLINE void fetch_block_scales(Shared& shared, const Tile& tile, const u8* scales, int channels, int all_steps) {
    for (u32 piece = threadIdx.x; piece < CHANNELS * STEPS; piece += THREADS) {
        const int row = piece / STEPS, step = piece % STEPS;
        const i64 source = (i64)min(tile.channel + row, channels - 1) * all_steps + tile.first_step + step;
        if (step < tile.steps) copy_16_bytes(&shared.block_scales[row][16 * step], scales + 16 * source);
    }
}

INLINE void multiply(Shared& shared, const Tile& tile, Sums& sums) {
#pragma unroll 1
    for (u32 n = team(); n < tile.steps; n += TEAMS) {
        shared.full[n % STAGES].wait(n / STAGES);
        sums.add(shared.stages[n % STAGES], shared.block_scales, n);
        if (threadIdx.x % 32 == 0 && n + 1 > Sums::LAG) shared.empty[(n - Sums::LAG) % STAGES].arrive();
    }
    sums.finish();
}

// The end of the work, in which a thread has four channels of every few tokens. The splits take turns at the tokens.
struct Columns {
    static constexpr int QUADS = OUTPUTS / 4, STRIDE = THREADS / QUADS * SPLITS;
    int channel;
    float4 scale[HALVES];
    uint2 bias[HALVES];
    bool biased;

    INLINE Columns(const Tile& tile, const float* scales, const bf16* biases, int channels) {
        channel = threadIdx.x % QUADS * 4, biased = biases;
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            const int at = half * channels + min(tile.channel + channel, channels - 4);
            scale[half] = scales ? *(const float4*)(scales + at) : float4{1, 1, 1, 1};
            bias[half] = biases ? *(const uint2*)(biases + at) : uint2{};
        }
    }

    INLINE void store(const Shared& shared, const Tile& tile, bf16* out, int rows, int channels) const {
        const int first = threadIdx.x / QUADS * SPLITS + tile.split, end = min(TOKENS, rows - tile.token);
        if (first >= STRIDE || tile.channel + channel >= channels) return;
        out += (i64)tile.token * channels + tile.channel + channel;
#pragma unroll 4
        for (int token = first; token < end; token += STRIDE) {
            const float own = shared.token_scales[token];
            float values[HALVES][4];
#pragma unroll
            for (int half = 0; half < HALVES; half++) {
                float4 sum = {};
#pragma unroll
                for (int i = 0; i < SPLITS * PARTS; i++) {
                    const float* at = &shared.parts[i % PARTS][token][half * OUTPUTS + channel];
                    const float4 part = SPLITS == 1 ? *(const float4*)at : load_from(i / PARTS, at);
                    sum = i ? float4{sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w} : part;
                }
                values[half][0] = scaled(sum.x, own, scale[half].x, first_of(bias[half].x), biased);
                values[half][1] = scaled(sum.y, own, scale[half].y, second_of(bias[half].x), biased);
                values[half][2] = scaled(sum.z, own, scale[half].z, first_of(bias[half].y), biased);
                values[half][3] = scaled(sum.w, own, scale[half].w, second_of(bias[half].y), biased);
            }
            const u64 low = pack(result(values, 0), result(values, 1));
            const u64 high = pack(result(values, 2), result(values, 3));
            *(u64*)(out + token * channels) = high << 32 | low;
        }
    }
};

// A scale or bias that is null is left out. `channels` are those of the result.
extern "C" __global__ void CLUSTERED __launch_bounds__(BLOCK_THREADS, BLOCKS_PER_SM) linear(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const u8* block_scales,
    const float* token_scales, const float* channel_scales, const bf16* bias, bf16* out, i64 rows, i64 channels,
    i64 steps) {
    Shared& shared = *(Shared*)shared_memory;
    const Tile tile(steps);
    const bool fetches = __shfl_sync(0xffffffffu, warp(), 0) == WARPS;
    if (FP4 && !fetches) fetch_block_scales(shared, tile, block_scales, channels, steps);
    if (threadIdx.x == THREADS) prefetch_map(weight), prefetch_map(x);
    if (threadIdx.x < STAGES) shared.full[threadIdx.x].start(1), shared.empty[threadIdx.x].start(WARPS / TEAMS);
    publish_barriers();
    __syncthreads();

    const Columns columns(tile, channel_scales, bias, channels);
    if (fetches) {
        if (threadIdx.x == THREADS) fetch(shared, tile, channels, x, weight);
        __syncwarp();
    } else {
        if (FP4) wait_for_own_copies(), sync_first(THREADS);
        wait_for_inputs();
        launch_next();
        const float own = token_scales ? token_scales[min(tile.token + (int)threadIdx.x % TOKENS, (int)rows - 1)] : 1.f;
        Sums sums;
        multiply(shared, tile, sums);
        if (threadIdx.x < TOKENS) shared.token_scales[threadIdx.x] = GAIN * own;
        sync_first(THREADS);  // the parts take the stages' place
        sums.write(shared.parts);
    }
    if (SPLITS == 1) __syncthreads();
    else arrive_in_cluster<true>(), wait_for_cluster();
    columns.store(shared, tile, out, rows, channels);
    if (SPLITS > 1) arrive_in_cluster<false>(), wait_for_cluster();  // the others may still need this block's parts
}
