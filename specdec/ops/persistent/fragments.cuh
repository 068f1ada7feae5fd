// Activations stay in the tensor cores' layout throughout. A fragment is a tile's 16 tokens by 8 channels, of which a
// lane has channels 2 pair() and 2 pair() + 1 of tokens row() and row() + 8: as a float4, or in BF16 as a uint2.
// A float2 holds one number for each of the two tokens.

constexpr int THREADS = 32 * WARPS, TILE = 16;
constexpr u32 ALL_LANES = 0xffffffff;

INLINE int cluster() { return blockIdx.x / RANKS; }
INLINE int rank() { return blockIdx.x % RANKS; }
INLINE int row() { return group(); }
INLINE int pair() { return place(); }

using Fragment = uint2[32];
using ByToken = float2[8];

INLINE float4 widen(uint2 x) { return {first_of(x.x), second_of(x.x), first_of(x.y), second_of(x.y)}; }
INLINE uint2 narrow(float4 x) { return {pack(x.x, x.y), pack(x.z, x.w)}; }
INLINE uint2 bits(float2 x) { return {__float_as_uint(x.x), __float_as_uint(x.y)}; }

INLINE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
INLINE float2 operator*(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }
INLINE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
INLINE float4 operator*(float4 a, float2 b) { return {a.x * b.x, a.y * b.x, a.z * b.y, a.w * b.y}; }

// What the lane whose number differs in the bits of `mask` has.
INLINE float2 across(float2 x, int mask) {
    return {__shfl_xor_sync(ALL_LANES, x.x, mask), __shfl_xor_sync(ALL_LANES, x.y, mask)};
}

INLINE float2 token_sums(float4 x) {
    float2 sums = {x.x + x.y, x.z + x.w};
    sums = sums + across(sums, 1);
    return sums + across(sums, 2);
}
