// The sizes that follow from those of cuda.py, and what a block keeps in shared memory.

static_assert(WARPS >= 2, "one warp relates the keys, and another the queries");
constexpr int T = 16 * TILES;  // the window, padded
constexpr int CAPACITY = FLUSH_AFTER + (RING - FLUSH_AFTER) / 2;  // of committed entries
constexpr int RING_TILES = (CAPACITY + 15) / 16;
constexpr int SLABS = K / 16;
constexpr int THREADS = 32 * WARPS, COLUMNS = 32 * WARPS;
constexpr int GROUP = HEADS / KEY_HEADS;

constexpr int CHANNELS = 2 * KEY_HEADS * K + HEADS * V;
constexpr int REACH = TAPS - 1, HISTORY = REACH + (RING - FLUSH_AFTER) / 2;  // of the convolution, in tokens
constexpr int Q_AT = 0, K_AT = K, V_AT = 2 * K, LINE = V_AT + COLUMNS;  // a block's channels of a token, side by side

using Line = bf16[LINE + 8];  // padded, as are the next two, to spread a column over the banks
using KeyRow = bf16[K + 8];
using WindowMatrix = float[T][T + 4];
using Slab = float4[16][8];

// Each warp's STAGES slabs come after it.
struct alignas(128) Shared {
    Line lines[REACH + T];  // the tokens before the window, then its own
    KeyRow ring_keys[16 * RING_TILES];
    u32 taps[LINE / 2][TAPS];  // of two channels, one after the other
    WindowMatrix inverse, scores;
    float ring_totals[16 * RING_TILES], v_scale[T], k_scale[T], q_scale[T];
    u32 a[T], b[T], masks[T];  // a and b come with a neighbour, since a copy is of 4 bytes at least
    float a_log, dt_bias;
};
static_assert(sizeof(Shared) + WARPS * STAGES * sizeof(Slab) == SHARED_BYTES);
static_assert(EARLY_STAGES <= STAGES && STAGES <= SLABS);

template <int SIZE = RING>
INLINE u32 wrap(u32 entry) { return min(entry, entry - SIZE); }
