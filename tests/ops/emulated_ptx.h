// ReplaySSM's PTX and CUDA's built-ins on a CPU, after the PTX manual's fragment layouts. Each thread is a coroutine.
// It is as unkind as a GPU may be: a warp runs as far ahead as barriers let it, shared memory starts as NaN,
// and an asynchronous copy spoils its target at once but arrives only when it is waited for.
// Every warp-wide instruction also orders memory here, so a missing __syncwarp is left to compute-sanitizer.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using bf16 = unsigned short;
using std::max, std::min;

#define INLINE inline
#define __global__
#define __launch_bounds__(...)
#define __expf expf

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

struct Copy { void* target; const void* source; int bytes; };
struct Offer { u32 words[6]; const void* pointer; };

struct Thread {
    jmp_buf resume;
    bool started, blocked, done;
    int turn;
    std::vector<Copy> open;
    std::deque<std::vector<Copy>> groups;
};

static struct { u32 x, y, z; } threadIdx, blockIdx;
alignas(128) static char shared_memory[SHARED_BYTES];
static Thread threads[32 * WARPS];
static Offer offers[WARPS][2][32];
static jmp_buf scheduler;
static int faults;

static void pause_thread() {
    if (!_setjmp(threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

// What each lane of the warp has offered.
static const Offer* exchange(Offer offer) {
    Offer* all = offers[threadIdx.x / 32][threads[threadIdx.x].turn++ % 2];
    all[threadIdx.x % 32] = offer;
    pause_thread();
    return all;
}

static void check_shared(const void* pointer, int bytes) {
    const auto offset = (const char*)pointer - shared_memory;
    faults += offset < 0 || offset + bytes > SHARED_BYTES || offset % bytes;
}

INLINE float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
INLINE float __fdividef(float x, float y) { return x / y; }
INLINE int __clz(u32 bits) { return bits ? __builtin_clz(bits) : 32; }
INLINE float rsqrtf(float x) { return 1 / sqrtf(x); }
INLINE void __syncwarp() { exchange({}); }
INLINE void __syncthreads() { threads[threadIdx.x].blocked = true, pause_thread(); }

template <typename Value>
INLINE Value __shfl_sync(u32, Value value, int source) {
    return __builtin_bit_cast(Value, exchange({{__builtin_bit_cast(u32, value)}})[source % 32].words[0]);
}

template <int BYTES>
INLINE void copy_async(void* target, const void* source, bool wanted = true) {
    static const char zeros[16] = {};
    check_shared(target, BYTES);
    faults += (uintptr_t)source % BYTES != 0;
    memset(target, 0xff, BYTES);
    threads[threadIdx.x].open.push_back({target, wanted ? source : zeros, BYTES});
}

INLINE void end_copy_group() { threads[threadIdx.x].groups.push_back(std::exchange(threads[threadIdx.x].open, {})); }

template <int PENDING>
INLINE void wait_for_copies() {
    for (auto& groups = threads[threadIdx.x].groups; groups.size() > PENDING; groups.pop_front())
        for (const Copy& copy : groups.front()) memcpy(copy.target, copy.source, copy.bytes);
}

INLINE void store_if(bool wanted, bf16* target, u32 pair) {
    if (wanted) *(u32*)target = pair;
}

INLINE void launch_next() {}
INLINE void wait_for_inputs() {}

template <bool TRANSPOSE>
static void load_blocks(u32 (&blocks)[4], const void* row) {
    check_shared(row, 16);
    const Offer* all = exchange({{}, row});
    const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int b = 0; b < 4; b++) {
        auto at = [&](int r, int c) -> u32 { return ((const bf16*)all[8 * b + r].pointer)[c]; };
        auto value = [&](int i) { return TRANSPOSE ? at(pair + i, group) : at(group, pair + i); };
        blocks[b] = value(0) | value(1) << 16;
    }
}

static void mma(float& c0, float& c1, float& c2, float& c3, const u32 (&a)[4], u32 b0, u32 b1) {
    const Offer* all = exchange({{a[0], a[1], a[2], a[3], b0, b1}});
    float* sums[4] = {&c0, &c1, &c2, &c3};
    for (int i = 0; i < 4; i++) {
        const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 16; k += 2) {
            const u32 left = all[row % 8 * 4 + k % 8 / 2].words[row / 8 + k / 8 * 2];
            const u32 right = all[column * 4 + k % 8 / 2].words[4 + k / 8];
            *sums[i] += __uint_as_float(left << 16) * __uint_as_float(right << 16) +
                        __uint_as_float(left >> 16 << 16) * __uint_as_float(right >> 16 << 16);
        }
    }
}

INLINE u32 pack(float first, float second) {
    auto round = [](float x) -> u32 {
        const u32 bits = __builtin_bit_cast(u32, x);
        return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(first) | round(second) << 16;
}

static void (*body)();

static void thread_main() {
    body();
    wait_for_copies<0>();
    threads[threadIdx.x].done = true;
    pause_thread();
}

// Runs a thread to its next pause. swapcontext would make a system call at each.
static void advance(int index) {
    alignas(16) static char stacks[32 * WARPS][1 << 16];
    static ucontext_t context;
    threadIdx.x = index;
    if (_setjmp(scheduler)) return;
    if (std::exchange(threads[index].started, true)) _longjmp(threads[index].resume, 1);
    getcontext(&context);
    context.uc_stack = {stacks[index], 0, sizeof stacks[index]};
    makecontext(&context, thread_main, 0);
    setcontext(&context);
}

// `order` is 0 or -1, for threads in rising or falling order.
static void run_block(int order) {
    memset(shared_memory, 0xff, SHARED_BYTES);
    for (Thread& thread : threads) thread = {};
    while (!threads[0].done) {
        for (int warp = 0; warp < WARPS; warp++) {
            const int first = 32 * (order ? WARPS - 1 - warp : warp);
            while (!threads[first].blocked && !threads[first].done)
                for (int lane = 0; lane < 32; lane++) advance(first + ((lane ^ order) & 31));
        }
        for (Thread& thread : threads)
            faults += thread.done != threads[0].done || thread.turn != threads[(&thread - threads) / 32 * 32].turn;
        for (Thread& thread : threads) thread.blocked = false;
        if (faults) return;
    }
}

template <typename... Parameters, size_t... I>
static void call(void (*kernel)(Parameters...), const uint64_t* words, std::index_sequence<I...>) {
    kernel((Parameters)words[I]...);
}

// Returns how many accesses were misaligned or out of bounds, and how many threads parted at a barrier.
template <typename... Parameters>
static int run_grid(void (*kernel)(Parameters...), const uint64_t* words, u32 x, u32 y, u32 z, int order) {
    static auto* function = kernel;
    static const uint64_t* arguments;
    arguments = words, faults = 0;
    body = [] { call(function, arguments, std::index_sequence_for<Parameters...>()); };
    for (u32 n = 0; n < x * y * z && !faults; n++) {
        const u32 block = order ? x * y * z - 1 - n : n;
        blockIdx = {block % x, block / x % y, block / x / y};
        run_block(order);
    }
    return faults;
}
