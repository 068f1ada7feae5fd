// Hopper's copy engine, barriers, clusters and tensor cores.

struct alignas(64) TensorMap { u64 opaque[16]; };

// The same place in another block of the cluster.
INLINE u32 address_in(int rank, const void* shared) {
    u32 mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address(shared)), "r"(rank));
    return mapped;
}

INLINE float4 load_from(u32 rank, const float* shared) {
    float4 x;
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w) : "r"(address_in(rank, shared)) : "memory");
    return x;
}

// Only a barrier that PUBLISHES makes this thread's writes visible, at the cost of waiting for them.
template <bool PUBLISHES>
INLINE void arrive_in_cluster() {
    if (PUBLISHES) asm volatile("barrier.cluster.arrive.release;" ::: "memory");
    else asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
INLINE void wait_for_cluster() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }
INLINE void sync_first(int threads) { asm volatile("bar.sync 1, %0;" :: "r"(threads) : "memory"); }

// A phase ends when the stated number have arrived and all expected bytes have landed.
struct Barrier {
    u64 state;

    INLINE void start(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address(this)), "r"(arrivals) : "memory");
    }
    INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address(this)) : "memory"); }
    INLINE void expect(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(address(this)), "r"(bytes) : "memory");
    }
    INLINE bool has_ended(u32 phase) {
        u32 ended;
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(ended) : "r"(address(this)), "r"(phase & 1) : "memory");
        return ended;
    }
    INLINE void wait(u32 phase) {
        asm volatile("{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
                     " @!over bra again; }" :: "r"(address(this)), "r"(phase & 1) : "memory");
    }
};

INLINE void arrive_in(u32 rank, Barrier& barrier) {
    asm volatile("{ .reg .b32 mapped; mapa.shared::cluster.u32 mapped, %0, %1;"
                 " mbarrier.arrive.shared::cluster.b64 _, [mapped]; }" :: "r"(address(&barrier)), "r"(rank) : "memory");
}

INLINE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

constexpr u64 KEEP = 0x1000000000000000, READ_ONCE = 0x12F0000000000000;  // what the L2 cache does with a line

// The map's box at a byte of a row, with zeros for what lies outside the matrix.
INLINE void copy_box(void* target, const TensorMap& map, int byte, int row, Barrier& landed, u64 policy = KEEP) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 :: "r"(address(target)), "l"(&map), "r"(byte), "r"(row), "r"(address(&landed)), "l"(policy)
                 : "memory");
}

// How wgmma finds rows of 128 bytes, in which the copy engine has put piece p of row r at 16 * (p ^ r % 8).
INLINE u64 describe(const void* rows) { return (address(rows) & 0x3FFFF) >> 4 | (1024ull >> 4) << 32 | 1ull << 62; }

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
INLINE void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// Keeps the compiler from moving a use of sums that are still being written.
template <int COUNT>
INLINE void pin(float (&sums)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i]) :: "memory");
}

// For each thread of a whole warpgroup, which gives them up or takes what others have.
template <int COUNT>
INLINE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }
template <int COUNT>
INLINE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }

// Of two pairs of BF16.
INLINE u32 times(u32 a, u32 b) {
    u32 product;
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}
