// Where a thread stands, and what its words hold.

INLINE int warp() { return threadIdx.x / 32; }
INLINE int lane() { return threadIdx.x % 32; }

// In the tensor cores' layouts a lane is in one of 8 groups, which share their rows, at one of 4 places.
INLINE int group() { return lane() / 4; }
INLINE int place() { return lane() % 4; }

// Of a pair of BF16, the first is the low half.
INLINE float first_of(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float second_of(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }
