// BF16 x times the transpose of an NVFP4 weight, on Hopper. tiling.py defines the sizes.
//
// A block makes TOKENS by CHANNELS of the result. Each warpgroup expands 64 channels in its registers, as wgmma's left
// operand, and the right one is the tokens in shared memory. Two more warps stream the codes and x, each through a
// ring of its own. Weights depend on no kernel, so their ring fills while the kernel before still runs.
// The SPLITS blocks of a cluster divide the depth, and add up their sums in a fixed order.

extern __shared__ __align__(1024) char shared_memory[];

constexpr int WARPS = CHANNELS / 16, THREADS = 32 * WARPS;  // that multiply
constexpr int OCTETS = TOKENS / 8;  // a thread has four sums in each: two tokens by two channels

// The depth is counted in lines of 64 values, which are 128 bytes of x. A step is 128 bytes of codes.
constexpr int STEP_LINES = 4;
using Row = u8[128];

// The barriers of a ring, in which copy n goes to stage n % STAGES.
template <int STAGES>
struct Ring {
    Barrier full[STAGES], empty[STAGES];

    INLINE void start() {
#pragma unroll
        for (int i = 0; i < STAGES; i++) full[i].start(1), empty[i].start(WARPS);
    }
    INLINE Barrier& claim(u32 n, u32 bytes) {
        if (n >= STAGES) empty[n % STAGES].wait(n / STAGES - 1);
        full[n % STAGES].expect(bytes);
        return full[n % STAGES];
    }
    INLINE void wait(u32 n) { full[n % STAGES].wait(n / STAGES); }
    INLINE void release(u32 n) {
        if (threadIdx.x % 32 == 0) empty[n % STAGES].arrive();
    }
};

struct Shared {
    union {
        struct {
            Row x[X_STAGES][X_LINES][TOKENS], codes[CODE_STAGES][CHANNELS];
        };
        float4 parts[SPLITS > 1 ? (OCTETS + SPLITS - 1) / SPLITS : 1][SPLITS][THREADS];
    };
    Ring<X_STAGES> x_ring;
    Ring<CODE_STAGES> code_ring;
    Barrier parts_landed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && X_STAGES >= 2);

struct Tile {
    int split, channel, token, first_line, lines;

    INLINE Tile(int all_lines) {
        split = blockIdx.x % SPLITS, channel = blockIdx.x / SPLITS * CHANNELS, token = blockIdx.y * TOKENS;
        first_line = split * all_lines / SPLITS, lines = (split + 1) * all_lines / SPLITS - first_line;
    }
};

// A thread's two rows of the left operand are this channel of the tile and the next, so that it stores them together.
INLINE int own_channel() { return threadIdx.x / 4 * 2; }

INLINE void fetch_codes(Shared& shared, const Tile& tile, const TensorMap& codes) {
    const u64 policy = gridDim.y == 1 ? READ_ONCE : KEEP;
#pragma unroll 1
    for (u32 n = 0; n * STEP_LINES < tile.lines; n++) {
        Barrier& landed = shared.code_ring.claim(n, sizeof(shared.codes[0]));
        copy_box(shared.codes[n % CODE_STAGES], codes, 32 * tile.first_line + 128 * n, tile.channel, landed, policy);
    }
}

INLINE void fetch_x(Shared& shared, const Tile& tile, const TensorMap& x) {
    wait_for_inputs();
#pragma unroll 1
    for (u32 n = 0; n * X_LINES < tile.lines; n++) {
        Barrier& landed = shared.x_ring.claim(n, sizeof(shared.x[0]));
#pragma unroll
        for (int i = 0; i < X_LINES; i++)
            copy_box(shared.x[n % X_STAGES][i], x, 128 * (tile.first_line + n * X_LINES + i), tile.token, landed);
    }
}

// The copy engine is slow at rows as short as a step's scales, so they go straight to registers, a step ahead.
// Each place of a group loads and expands those of one line.
struct Scales {
    const u32* source;  // a word for each line
    int all_lines, lines;
    u32 ahead[2], pairs[2][2];

    INLINE Scales(const u32* words, const Tile& tile, int channels, int all_lines) : all_lines(all_lines) {
        source = words + (i64)min(tile.channel + own_channel(), channels - 2) * all_lines + tile.first_line;
        lines = tile.lines;
        load(0);
#pragma unroll 1
        for (int line = 16 * place(); line < lines + 15; line += 64)
            for (int row = 0; row < 2; row++)
                asm volatile("prefetch.global.L2 [%0];" :: "l"(source + row * all_lines + min(line, lines - 1)));
    }

    INLINE void load(int step) {
        const int line = min(STEP_LINES * step + place(), lines - 1);
        ahead[0] = __ldg(source + line), ahead[1] = __ldg(source + all_lines + line);
    }

    INLINE void begin(int step) {
#pragma unroll
        for (int i = 0; i < 4; i++) pairs[i / 2][i % 2] = expand_scales(ahead[i / 2], i % 2);
        load(step + 1);
    }

    // Those of the step's blocks 2 * piece and 2 * piece + 1.
    INLINE u32 of(int row, int piece) const { return __shfl_sync(0xffffffffu, pairs[row][piece % 2], piece / 2, 4); }
};

// A piece is 16 bytes of each row's codes: the left operands of two products.
struct Piece {
    uint4 codes[2];
    u32 scales[2];

    // `first` is the offset of the first piece of the thread's first row. The rest follow by the copy engine's swizzle.
    INLINE void load(const Shared& shared, u32 first, const Scales& all_scales, int piece) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            codes[row] = *(const uint4*)((const u8*)shared.codes + (first ^ 16 * (piece ^ row)) + sizeof(Row) * row);
            scales[row] = all_scales.of(row, piece);
        }
    }

    INLINE void expand(u32 (&left)[4], int block) const {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const u32 scale = both_halves(scales[row], block);
            left[row] = expand_codes(block ? codes[row].z : codes[row].x, scale);
            left[2 + row] = expand_codes(block ? codes[row].w : codes[row].y, scale);
        }
    }
};

// One batch of products runs while the next is expanded. The last is still running at the end.
INLINE void multiply(Shared& shared, const Tile& tile, Scales& scales, float (&sums)[4 * OCTETS]) {
#pragma unroll 1
    for (u32 step = 0; step * STEP_LINES < tile.lines; step++) {
        scales.begin(step);
        shared.code_ring.wait(step);
        Piece piece;
        const u32 offset = (step % CODE_STAGES * CHANNELS + own_channel()) * sizeof(Row) + own_channel() % 8 * 16;
        piece.load(shared, offset, scales, 0);
#pragma unroll
        for (int first = 0; first < 4 * STEP_LINES; first += BATCH) {
            const u32 line = step * STEP_LINES + first / 4, n = step * (STEP_LINES / X_LINES) + first / 4 / X_LINES;
            if (first % 4 == 0 && first && line >= tile.lines) return;  // after a `break`, ptxas overlaps nothing
            u32 left[BATCH][4];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const int block = first + i;
                piece.expand(left[i], block % 2);
                if (block % 2 && block < 15) piece.load(shared, offset, scales, block / 2 + 1);
            }
            const bool new_stage = first % (4 * X_LINES) == 0;
            if (new_stage) shared.x_ring.wait(n);
            const u64 x = describe(shared.x[n % X_STAGES][first / 4 % X_LINES]);
            // The operands must be complete before the fence.
#pragma unroll
            for (int i = 0; i < 4 * BATCH; i++) asm volatile("" : "+r"(left[i / 4][i % 4]));
            begin_products();
#pragma unroll
            for (int i = 0; i < BATCH; i++) WGMMA(sums, left[i], x + 2 * (first % 4 + i));
            end_products();
            wait_for_products<1>();
            if (new_stage && n > 0) shared.x_ring.release(n - 1);
        }
        shared.code_ring.release(step);
    }
}

struct Output {
    u32* first;  // the thread's two channels of its first token
    u32 stride;
    int tokens;
    float2 scale;
    u32 bias;

    INLINE Output(const Tile& tile, const float* scales, const bf16* biases, bf16* out, int rows, int channels) {
        const int channel = tile.channel + own_channel(), token = tile.token + 2 * place();
        first = (u32*)(out + (i64)token * channels + channel), stride = channels / 2;
        tokens = channel < channels ? rows - token : 0;
        const int at = min(channel, channels - 2);
        scale = {scales[at], scales[at + 1]};
        bias = biases ? biases[at] | (u32)biases[at + 1] << 16 : 0;
    }

    INLINE void store(int token, float low, float high) const {
        const u32 pair = pack(fmaf(low, GAIN * scale.x, first_of(bias)), fmaf(high, GAIN * scale.y, second_of(bias)));
        if (token < tokens) first[token * stride] = pair;
    }
    INLINE void store(int octet, float4 sums) const {
        store(8 * octet, sums.x, sums.z), store(8 * octet + 1, sums.y, sums.w);
    }
};

INLINE float4 octet_of(const float* sums, int octet) {
    return {sums[4 * octet], sums[4 * octet + 1], sums[4 * octet + 2], sums[4 * octet + 3]};
}

// To the same address in another block of the cluster, whose barrier counts the bytes.
INLINE void send(u32 rank, float4* target, float4 x, Barrier& landed) {
    asm volatile("{ .reg .b32 target, landed; mapa.shared::cluster.u32 target, %0, %2;"
                 " mapa.shared::cluster.u32 landed, %1, %2;"
                 " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 " [target], {%3, %4, %5, %6}, [landed]; }"
                 :: "r"(address(target)), "r"(address(&landed)), "r"(rank), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
                 : "memory");
}

// The splits take turns at the octets.
INLINE void add_splits(Shared& shared, const Tile& tile, const float* sums, const Output& output) {
    const int octets = (OCTETS + SPLITS - 1 - tile.split) / SPLITS;
    if (threadIdx.x == 0) shared.parts_landed.expect(octets * (SPLITS - 1) * sizeof(shared.parts[0][0]));
    arrive_in_cluster<false>(), wait_for_cluster();  // the parts take the stages' place
#pragma unroll
    for (int i = 0; i < OCTETS; i++) {
        float4* part = &shared.parts[i / SPLITS][tile.split][threadIdx.x];
        if (i % SPLITS == tile.split) *part = octet_of(sums, i);
        else send(i % SPLITS, part, octet_of(sums, i), shared.parts_landed);
    }
    shared.parts_landed.wait(0);
#pragma unroll 2
    for (int i = 0; i < octets; i++) {
        float4 sum = shared.parts[i][0][threadIdx.x];
#pragma unroll
        for (int split = 1; split < SPLITS; split++) {
            const float4 part = shared.parts[i][split][threadIdx.x];
            sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        output.store(i * SPLITS + tile.split, sum);
    }
}

// A bias that is null is left out.
extern "C" __global__ void CLUSTERED __launch_bounds__(ALL_THREADS, BLOCKS_PER_SM) nvfp4_linear(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap codes, const u32* block_scales,
    const float* channel_scales, const bf16* bias, bf16* out, i64 rows, i64 channels, i64 lines) {
    Shared& shared = *(Shared*)shared_memory;
    const Tile tile(lines);
    const int warp = __shfl_sync(0xffffffffu, threadIdx.x / 32, 0);
    if (threadIdx.x == THREADS) prefetch_map(codes), shared.code_ring.start();
    if (threadIdx.x == THREADS + 32) prefetch_map(x), shared.x_ring.start(), shared.parts_landed.start(1);
    publish_barriers();
    __syncthreads();

    if (warp >= WARPS) {
        if constexpr (REGISTERS > 0) lower_registers<32>();
        if (threadIdx.x == THREADS) fetch_codes(shared, tile, codes);
        if (threadIdx.x == THREADS + 32) fetch_x(shared, tile, x);
        __syncwarp();
        if (SPLITS > 1) arrive_in_cluster<false>(), wait_for_cluster();
        return;
    }
    if constexpr (REGISTERS > 0) raise_registers<REGISTERS>();
    Scales scales(block_scales, tile, channels, lines);
    const Output output(tile, channel_scales, bias, out, rows, channels);
    wait_for_inputs();
    launch_next();
    float sums[4 * OCTETS] = {};
    pin(sums);
    multiply(shared, tile, scales, sums);
    wait_for_products<0>(), pin(sums);
    if constexpr (SPLITS > 1) {
        add_splits(shared, tile, sums, output);
    } else {
#pragma unroll
        for (int i = 0; i < OCTETS; i++) output.store(i, octet_of(sums, i));
    }
}
