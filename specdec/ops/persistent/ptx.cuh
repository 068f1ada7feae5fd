// What only this kernel needs of the GPU.

extern __shared__ __align__(128) char shared_memory[];

INLINE void sync_cluster() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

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
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "l"(source), "l"(READ_ONCE) : "memory");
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
