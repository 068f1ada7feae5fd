// All that the kernel needs of the GPU beyond CUDA's built-ins. The tests swap this file for one that runs on a CPU.

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using bf16 = unsigned short;

#define INLINE __device__ __forceinline__

extern __shared__ __align__(128) char shared_memory[];

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Starts a copy to shared memory, or of zeros if the source is not wanted. Only 16 bytes can pass by the L1 cache.
template <int BYTES>
INLINE void copy_async(void* target, const void* source, bool wanted = true) {
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(shared_address(target)), "l"(source), "r"(wanted ? 16 : 0) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                     :: "r"(shared_address(target)), "l"(source), "n"(BYTES), "r"(wanted ? BYTES : 0) : "memory");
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

// As in launch.py.
INLINE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// Four 8 x 8 blocks of BF16, of which lane 8 i + r points at row r of block i.
template <bool TRANSPOSE>
INLINE void load_blocks(u32 (&blocks)[4], const void* row) {
    if constexpr (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                     : "r"(shared_address(row)) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                     : "r"(shared_address(row)) : "memory");
}

// c [16, 8] += a [16, 16] b [16, 8]
INLINE void mma(float& c0, float& c1, float& c2, float& c3, const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Rounds to BF16. The first goes in the low half.
INLINE u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}
