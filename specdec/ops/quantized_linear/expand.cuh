// NVFP4 weights to BF16, in the layout of wgmma's left operand. headers/nvfp4.cuh has the method.

// Unlike __byte_perm, it fills a byte with the source's sign if the selector's nibble has its top bit.
INLINE u32 permute(u32 low, u32 high, u32 selector) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
}

INLINE u32 both_halves(u32 pair, int half) {
    bf16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
    return pair;
}

// Scales 2 * pair and 2 * pair + 1 of a word's four, times 2^119.
INLINE u32 expand_scales(u32 e4m3, int pair) {
    return raise_scales(permute(e4m3, 0, pair ? 0x4342 : 0x4140) << 4 & 0x07F007F0);
}

// Of a word's eight codes, the two that this lane's place takes. Each gets to the top of a byte, whose sign then fills
// the rest of its half.
INLINE u32 expand_codes(u32 codes, u32 scale) {
    const u32 extended = permute(codes << 4, codes, 0xC480 + 0x1111 * place());
    return times(extended << 2 & 0x81C081C0, scale);
}
