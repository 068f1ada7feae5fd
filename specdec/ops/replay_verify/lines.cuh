// A block's lines of q, k and v: which thread has which part of them, and their causal convolution.

INLINE float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

// Shares out lines, so that a thread has the same 16 bytes in each of its own.
constexpr int PIECES = LINE / 8, LINES_AT_ONCE = THREADS / PIECES;

template <int LINES, typename Visit>
INLINE void for_own_lines(Visit visit) {
    if (threadIdx.x >= LINES_AT_ONCE * PIECES) return;
#pragma unroll
    for (int first = 0; first < LINES; first += LINES_AT_ONCE) {
        const int line = first + threadIdx.x / PIECES;
        if (LINES % LINES_AT_ONCE == 0 || line < LINES) visit(line);
    }
}

// From a place in the block's line to one in qkv.
INLINE int channel_of(int at) {
    const int part = blockIdx.x, head = blockIdx.y, key_head = head / GROUP;
    if (at >= V_AT) return 2 * KEY_HEADS * K + head * V + part * COLUMNS + at - V_AT;
    return at >= K_AT ? (KEY_HEADS + key_head) * K + at - K_AT : key_head * K + at;
}

// A thread convolves two channels in place, and adds their first `kept` inputs to the slot's history. Those never
// take the place of the REACH entries before `start`, which other blocks may still have to read.
INLINE void convolve(Shared& shared, int pair, int width, bf16* history, u32 start, int kept) {
    const auto cell = [&](int t) -> u32& { return *(u32*)&shared.lines[REACH + t][2 * pair]; };
    history += channel_of(2 * pair);
    float weights[2 * TAPS];
#pragma unroll
    for (int i = 0; i < TAPS; i++)
        weights[2 * i] = first_of(shared.taps[pair][i]), weights[2 * i + 1] = second_of(shared.taps[pair][i]);

    u32 results[T];
#pragma unroll
    for (int t = 0; t < T; t++) {
        u32 inputs[TAPS], path = TREE ? shared.masks[min(t, width - 1)] : 0;
        int source = t;
#pragma unroll
        for (int tap = REACH; tap >= 0; tap--) {  // from a node to its parent; before the anchor come -1, -2 and so on
            inputs[tap] = cell(source);
            path &= (1u << max(source, 0)) - 1;
            source = path ? 31 - __clz(path) : source - 1;
        }
        float x = 0, y = 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++)
            x += weights[tap] * first_of(inputs[tap]), y += weights[TAPS + tap] * second_of(inputs[tap]);
        results[t] = pack(x * sigmoid(x), y * sigmoid(y));
    }
#pragma unroll
    for (int t = 0; t < T; t++) {
        store_if(t < kept, history + wrap<HISTORY>(start % HISTORY + t) * CHANNELS, cell(t));
        cell(t) = results[t];
    }
}
