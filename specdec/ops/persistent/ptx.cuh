// All that the kernel needs of the GPU beyond CUDA's built-ins.

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using bf16 = unsigned short;

#define INLINE __device__ __forceinline__

extern __shared__ __align__(128) char shared_memory[];

INLINE u32 address(const void* shared) { return (u32)__cvta_generic_to_shared(shared); }

// The same place in another block of the cluster.
INLINE u32 address_in(int rank, const void* shared) {
    u32 mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address(shared)), "r"(rank));
    return mapped;
}

// As in launch.py.
INLINE void wait_for_inputs() { asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory"); }

INLINE void sync_cluster() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A phase ends when one thread has said how many bytes to expect, and all have landed.
struct Barrier {
    u64 state;

    INLINE void start() { asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(address(this)) : "memory"); }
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
};

// Stores into the shared memory of block `rank`, and counts the bytes on its barrier.
#define SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
INLINE void send(int rank, void* target, u32 x, Barrier& landed) {
    asm volatile(SEND ".b32 [%0], %2, [%1];"
                 :: "r"(address_in(rank, target)), "r"(address_in(rank, &landed)), "r"(x) : "memory");
}
INLINE void send(int rank, void* target, uint2 x, Barrier& landed) {
    asm volatile(SEND ".v2.b32 [%0], {%2, %3}, [%1];"
                 :: "r"(address_in(rank, target)), "r"(address_in(rank, &landed)), "r"(x.x), "r"(x.y) : "memory");
}
INLINE void send(int rank, void* target, uint2 x, uint2 y, Barrier& landed) {
    asm volatile(SEND ".v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                 :: "r"(address_in(rank, target)), "r"(address_in(rank, &landed)),
                    "r"(x.x), "r"(x.y), "r"(y.x), "r"(y.y) : "memory");
}

// Any block of the grid sees these eight bytes change as one.
INLINE void post(uint2* word, uint2 x) {
    asm volatile("{ .reg .b64 w; mov.b64 w, {%1, %2}; st.relaxed.gpu.global.b64 [%0], w; }"
                 :: "l"(word), "r"(x.x), "r"(x.y) : "memory");
}
INLINE uint2 peek(const uint2* word) {
    uint2 x;
    asm volatile("{ .reg .b64 w; ld.relaxed.gpu.global.b64 w, [%2]; mov.b64 {%0, %1}, w; }"
                 : "=r"(x.x), "=r"(x.y) : "l"(word) : "memory");
    return x;
}

// Four words, which the caches need not keep.
INLINE void load_once(u32* x, const uint4* source) {
    constexpr u64 READ_ONCE = 0x12F0000000000000;
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "l"(source), "l"(READ_ONCE) : "memory");
}

INLINE void copy_16_bytes(void* target, const void* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(address(target)), "l"(source) : "memory");
}
INLINE void wait_for_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8 x 8 blocks of BF16, of which lane 8 i + r points at row r of block i.
template <bool TRANSPOSE>
INLINE void load_blocks(u32 (&blocks)[4], const void* row) {
    if constexpr (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                     : "r"(address(row)) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                     : "r"(address(row)) : "memory");
}

// c [16, 8] += a [16, 8] b [8, 8], once or for two such pairs.
INLINE void mma(float4& c, uint2 a, u32 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w) : "r"(a.x), "r"(a.y), "r"(b));
}
INLINE void mma(float4& c, uint2 a0, uint2 a1, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a0.x), "r"(a0.y), "r"(a1.x), "r"(a1.y), "r"(b0), "r"(b1));
}

// Rounds to BF16. The first goes in the low half.
INLINE u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}
