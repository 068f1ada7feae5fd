// What only persistent.cu needs of the GPU.

INLINE void prefetch(const void* global) { asm volatile("prefetch.global.L1 [%0];" :: "l"(global)); }

// Before the copy engine reads what this thread wrote to shared memory.
INLINE void publish_to_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// To the same place in both blocks of a cluster, each of which counts the bytes at its own barrier.
INLINE void copy_box_to_pair(void* target, const TensorMap& map, int byte, int row, Barrier& landed, u64 policy) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], 3, %5;"
                 :: "r"(address(target)), "l"(&map), "r"(byte), "r"(row), "r"(address(&landed)), "l"(policy)
                 : "memory");
}

// True in one lane of the warp, always the same.
INLINE bool elected() {
    u32 chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}

// [16, 8] values from the tensor cores' layout, to the rows that the first 16 lanes name.
INLINE void store_fragments(void* row, const u32 (&pairs)[2]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};"
                 :: "r"(address(row)), "r"(pairs[0]), "r"(pairs[1]) : "memory");
}

INLINE void send_row(void* target, const void* shared, u32 bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 :: "l"(target), "r"(address(shared)), "r"(bytes) : "memory");
}
INLINE void send_box(const TensorMap& map, int byte, int row, const void* shared) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 :: "l"(&map), "r"(byte), "r"(row), "r"(address(shared)) : "memory");
}
INLINE void end_rows() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
INLINE void wait_for_rows_to_leave() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
INLINE void wait_for_rows_to_land() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
