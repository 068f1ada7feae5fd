// How NVFP4 weights become BF16.
//
// Bits that are moved to the bottom of BF16's exponent make a tiny multiple of their value, subnormals included:
// a code over 2^126, or a scale over 2^120. Their product is exact, and short of the weight by GAIN.

constexpr float GAIN = 128;

// A pair of such tiny scales, to their values times 2^119.
INLINE u32 raise_scales(u32 tiny) { return times(times(tiny, 0x7B807B80), 0x7B007B00); }
