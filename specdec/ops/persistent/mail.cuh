// How blocks hear from each other. A wait that lasts for seconds ends the kernel with an error.
//
// Between clusters, results go through mailboxes in global memory, from one thread to the threads of the same rank and
// number. The lowest bit of each word is set after an even layer and clear after an odd one. So a reader needs no
// barrier to know that a word is new, and an even number of layers leaves the mailboxes ready for the next launch.

constexpr u32 PATIENCE = 1 << 22;

INLINE void wait(Barrier& barrier, u32 phase) {
#pragma unroll 1
    for (u32 tries = 0; !barrier.has_ended(phase); tries++)
        if (tries == PATIENCE) __trap();
}

// What a block has just posted would reach its readers later if the next layer's weights were fetched at once.
INLINE void let_mail_pass(u32 cycles) {
    const u32 began = clock();
    while ((u32)clock() - began < cycles) {}
}

INLINE void broadcast(uint2* target, uint2 x, Barrier& landed) {
#pragma unroll
    for (int i = 0; i < RANKS; i++) send((rank() + i) % RANKS, target, x, landed);
}

INLINE uint2 tagged(uint2 word, int layer) { return {(word.x & ~1u) | (~layer & 1), word.y}; }
INLINE bool is_from(uint2 word, int layer) { return (word.x ^ layer) & 1; }

INLINE void post_residual(Mailbox& box, int layer, float4 x) {
    post(&box.residual[0][rank()][threadIdx.x], tagged(bits({x.x, x.y}), layer));
    post(&box.residual[1][rank()][threadIdx.x], tagged(bits({x.z, x.w}), layer));
}

INLINE void post_part(Mailbox& box, int part, int layer, float4 x) {
    x.x = __uint_as_float((__float_as_uint(x.x) + 0x10000) & 0xfffe0000);  // rounded, to leave room for the tag
    post(&box.parts[part][rank()][threadIdx.x], tagged(narrow(x), layer));
}

// The residual plus the parts, in a fixed order.
template <int PARTS>
INLINE float4 collect(const Mailbox& box, int layer) {
    uint2 words[2 + PARTS];
#pragma unroll 1
    for (u32 tries = 0;; tries++) {
        bool complete = true;
#pragma unroll
        for (int i = 0; i < 2 + PARTS; i++) {
            words[i] = peek(&(i < 2 ? box.residual[i] : box.parts[i - 2])[rank()][threadIdx.x]);
            complete &= is_from(words[i], layer);
        }
        if (__all_sync(ALL_LANES, complete)) break;
        if (tries == PATIENCE) __trap();
    }
    float4 sum = {__uint_as_float(words[0].x & ~1u), __uint_as_float(words[0].y),
                  __uint_as_float(words[1].x & ~1u), __uint_as_float(words[1].y)};
#pragma unroll
    for (int i = 2; i < 2 + PARTS; i++) sum = sum + widen({words[i].x & ~1u, words[i].y});
    return sum;
}
