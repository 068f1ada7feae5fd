// x times the transpose of a weight, for products that are bound by arithmetic but shallow. cuda.py defines the sizes.
//
// A block stays on its processor and goes through tiles of ROWS by CHANNELS. One thread streams their operands through
// a ring of stages. Two teams of four warps take the tiles in turn, so that the tensor cores work for one team while
// the other applies GELU and stores. The blocks of a cluster have the same channels, and each fetches a share of the
// weights for all.

extern __shared__ __align__(1024) char shared_memory[];

using Line = u8[128];
struct Stage { Line x[ROWS], weights[CHANNELS]; };
using Sums = float[ROWS / 64][CHANNELS / 2];

struct Shared {
    Stage stages[STAGES];
    Line results[8][16];  // each warp's, on their way from the tensor cores' layout to whole lines
    Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE int rank() { return blockIdx.x % CLUSTER; }

// A block's nth. Neighbouring clusters have the same rows, which so come from memory only once.
struct Tile {
    int row, channel;
    bool exists;

    INLINE Tile(int n, int rows, int channels) {
        const int index = (blockIdx.x + n * gridDim.x) / CLUSTER, across = (channels + CHANNELS - 1) / CHANNELS;
        const int first_row = index / across * CLUSTER * ROWS;
        row = first_row + rank() * ROWS, channel = index % across * CHANNELS, exists = first_row < rows;
    }
};

INLINE void copy_box_to_cluster(void* target, const TensorMap& map, int byte, int row, Barrier& landed) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 :: "r"(address(target)), "l"(&map), "r"(byte), "r"(row), "r"(address(&landed)),
                    "h"((unsigned short)((1 << CLUSTER) - 1)) : "memory");
}

// Every block of the cluster writes to a stage, so each must hear that this warp has read it.
INLINE void release(Barrier& empty) {
    if (lane() < CLUSTER) arrive_in(lane(), empty);
}

INLINE void wait_for_turn(int team) { asm volatile("bar.sync %0, 256;" :: "r"(1 + team) : "memory"); }
INLINE void give_turn_to(int team) { asm volatile("bar.arrive %0, 256;" :: "r"(1 + team) : "memory"); }

INLINE void fetch(Shared& shared, const Tile& tile, const TensorMap& x, const TensorMap& weight, u32 first, int steps) {
    const int share = rank() * (CHANNELS / CLUSTER);
#pragma unroll 1
    for (u32 n = first; n < first + steps; n++) {
        const int s = n % STAGES, byte = 128 * (n - first);
        if (n >= STAGES) shared.empty[s].wait(n / STAGES - 1);
        shared.full[s].expect(sizeof(Stage));
        copy_box(shared.stages[s].x, x, byte, tile.row, shared.full[s]);
        copy_box_to_cluster(shared.stages[s].weights[share], weight, byte, tile.channel + share, shared.full[s]);
    }
}

// The last stage's products are still under way when this returns.
INLINE void multiply(Shared& shared, Sums& sums, u32 first, int steps) {
#pragma unroll 1
    for (u32 n = first; n < first + steps; n++) {
        const Stage& stage = shared.stages[n % STAGES];
        const u64 upper = describe(stage.x[0]), lower = describe(stage.x[64]), weights = describe(stage.weights);
        shared.full[n % STAGES].wait(n / STAGES);
        pin(sums[0]), pin(sums[1]);
        begin_products();
#pragma unroll
        for (int piece = 0; piece < 8; piece += 2) {
            WGMMA(sums[0], upper + piece, weights + piece);
            WGMMA(sums[1], lower + piece, weights + piece);
        }
        end_products();
        wait_for_products<1>();
        if (n > first) release(shared.empty[(n - 1) % STAGES]);
    }
}

INLINE float gelu(float x) {
    float t;
    asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(x * (0.7978845608f + 0.0356774081f * x * x)));
    return 0.5f * x + 0.5f * x * t;
}

// Of a warp's 16 rows, the 64 channels whose sums begin at `sums`. Piece p of line r goes to 16 * (p ^ r % 8).
INLINE void round_into(Line (&lines)[16], const float* sums, const u32 (&biases)[8]) {
#pragma unroll
    for (int piece = 0; piece < 8; piece += 2) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float first = sums[4 * piece + 2 * i] + first_of(biases[piece + i / 2]);
            const float second = sums[4 * piece + 2 * i + 1] + second_of(biases[piece + i / 2]);
            pairs[i] = GELU ? pack(gelu(first), gelu(second)) : pack(first, second);
        }
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     :: "r"(address(&lines[lane() % 16][16 * (piece + lane() / 16 ^ lane() % 8)])),
                        "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
    }
}

// The L2 cache does the adding, so no thread waits for what was there. Each element has one writer.
INLINE void put(bf16* target, uint4 values) {
    if (ADDS)
        asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};"
                     :: "l"(target), "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w) : "memory");
    else *(uint4*)target = values;
}

INLINE void store(Line (&lines)[16], const Sums& sums, const Tile& tile, const bf16* bias, bf16* out, int rows,
                  int channels) {
#pragma unroll
    for (int part = 0; part < CHANNELS / 64; part++) {
        const int first = tile.channel + 64 * part, channel = first + lane() % 8 * 8;
        u32 biases[8];
#pragma unroll
        for (int piece = 0; piece < 8; piece++) {
            const int at = first + 8 * piece + lane() % 4 * 2;
            biases[piece] = bias && at < channels ? __ldg((const u32*)(bias + at)) : 0;
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            round_into(lines, sums[half] + 32 * part, biases);
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int line = 4 * i + lane() / 8, row = tile.row + 64 * half + threadIdx.x / 32 % 4 * 16 + line;
                const uint4 values = *(const uint4*)&lines[line][16 * (lane() % 8 ^ line % 8)];
                if (row < rows && channel < channels) put(out + (i64)row * channels + channel, values);
            }
            __syncwarp();
        }
    }
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(384, 1) vision_linear(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const bf16* bias, bf16* out,
    i64 rows, i64 channels, i64 steps) {
    Shared& shared = *(Shared*)shared_memory;
    if (threadIdx.x == 256) prefetch_map(x), prefetch_map(weight);
    if (threadIdx.x < STAGES) shared.full[threadIdx.x].start(1), shared.empty[threadIdx.x].start(4 * CLUSTER);
    publish_barriers();
    arrive_in_cluster<true>(), wait_for_cluster();
    launch_next();
    wait_for_inputs();

    const int team = __shfl_sync(0xffffffffu, threadIdx.x / 128, 0);
    if (team == 2) {  // it only fetches, and gives its registers to the others
        lower_registers<40>();
        if (threadIdx.x == 256)
            for (int n = 0; Tile(n, rows, channels).exists; n++)
                fetch(shared, Tile(n, rows, channels), x, weight, n * steps, steps);
        __syncwarp();
    } else {
        raise_registers<232>();
        for (int n = team; Tile(n, rows, channels).exists; n += 2) {
            Sums sums = {};
            if (n > 0) wait_for_turn(team);  // or it could mistake an earlier phase of a stage for its own
            multiply(shared, sums, n * steps, steps);
            if (Tile(n + 1, rows, channels).exists) give_turn_to(1 - team);
            wait_for_products<0>(), pin(sums[0]), pin(sums[1]);
            release(shared.empty[(u32)((n + 1) * steps - 1) % STAGES]);
            store(shared.results[threadIdx.x / 32], sums, Tile(n, rows, channels), bias, out, rows, channels);
        }
    }
    arrive_in_cluster<false>(), wait_for_cluster();  // the others may still release stages here
}
