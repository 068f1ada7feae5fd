// What only this kernel needs of the GPU. The tests swap this file and headers/ptx.cuh for one that runs on a CPU.

extern __shared__ __align__(128) char shared_memory[];

// Starts a copy to shared memory, or of zeros if the source is not wanted. Only 16 bytes can pass by the L1 cache.
template <int BYTES>
INLINE void copy_async(void* target, const void* source, bool wanted = true) {
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(address(target)), "l"(source), "r"(wanted ? 16 : 0) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                     :: "r"(address(target)), "l"(source), "n"(BYTES), "r"(wanted ? BYTES : 0) : "memory");
}

INLINE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's groups of copies, but for the newest PENDING.
template <int PENDING>
INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }

// Without a branch, which would keep the instructions around it from overlapping.
INLINE void store_if(bool wanted, bf16* target, u32 pair) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2; }"
                 :: "r"((u32)wanted), "l"(target), "r"(pair));
}

// c [16, 8] += a [16, 16] b [16, 8]
INLINE void mma(float& c0, float& c1, float& c2, float& c3, const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
