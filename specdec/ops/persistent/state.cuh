// What a launch is given, and what a block keeps in shared memory.

constexpr int KEYS = 32, SLOTS = 2;  // in a block of keys, and the blocks that a warp has room for

struct KeyBlock { bf16 keys[KEYS][DIM + 8], values[KEYS][DIM + 8]; };  // padded against bank conflicts
struct alignas(16) Softmax { float2 top, sum; };
struct alignas(16) GateAndUp { uint2 gate, up; };

// A buffer is written again only after an exchange that its readers joined when they were done, so one of each will do.
struct Shared {
    Fragment x[WARPS];
    ByToken warp_squares[WARPS], rank_squares[RANKS];
    union {
        struct {
            Fragment qkv[3][RANKS], q[DIM / 8], warp_out[DIM / 8][WARPS], rank_out[RANKS], out[DIM / 8];
            Softmax warp_softmax[WARPS][8], rank_softmax[RANKS][8];
            KeyBlock window, cached[RANKS][SLOTS];
        };
        struct {
            GateAndUp gate_up[INNER][RANKS][32];
            Fragment inner[RANKS * INNER];
        };
    };
    Barrier projected, activated, attended, merged, finished;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Mailbox { uint2 residual[2][RANKS][THREADS], parts[HEADS][RANKS][THREADS]; };
struct Mail { Mailbox from_attention, from_mlp; };

// cuda.py has the shapes. A u32 is two BF16.
struct Pass {
    const uint4 *attention_weights, *mlp_weights;
    const u32* final_norm;
    const i64* feature_places;
    Mail* mail;
    const u32* embeddings;
    const float* rotation;
    const i64 *slots, *starts, *cells, *ancestors, *page_table;
    bf16* entries;
    u32 *hidden, *features;
    i64 tokens, pages_per_slot, page_shift, cache_cells, feature_count;

    INLINE int tiles() const { return ((int)tokens + TILE - 1) / TILE; }

    // Which of its two tokens `half` is to a lane. The last token fills up the last tile.
    INLINE bool is_real(int tile, int half) const { return TILE * tile + 8 * half + row() < (int)tokens; }
    INLINE int token(int tile, int half) const { return min(TILE * tile + 8 * half + row(), (int)tokens - 1); }

    // The cached key or value that this cluster's head reads.
    INLINE bf16* entry(int layer, bool is_value, i64 cell) const {
        const i64 first_head = ((is_value * LAYERS + layer) * cache_cells + cell) * KV_HEADS;
        return entries + (first_head + cluster() / (HEADS / KV_HEADS)) * DIM;
    }
};
