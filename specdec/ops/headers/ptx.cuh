// What the kernels need of any GPU from sm_80 on, beyond CUDA's built-ins.

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using bf16 = unsigned short;

#define INLINE __device__ __forceinline__

INLINE u32 address(const void* shared) { return (u32)__cvta_generic_to_shared(shared); }

// As in launch.py, but each does only what it says.
#if __CUDA_ARCH__ >= 900
INLINE void launch_next() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
INLINE void wait_for_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
INLINE void launch_next() {}
INLINE void wait_for_inputs() {}
#endif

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

// Rounds to BF16. The first goes in the low half.
INLINE u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}
