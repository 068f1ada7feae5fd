// Products of a small matrix and a tile on the tensor cores, with about 16 bits of each float32 taking part.

template <typename Value>
INLINE Value from_lane(Value value, int source) { return __shfl_sync(0xffffffffu, value, source); }

// 16 rows by a warp's 32 columns of V. A lane holds row tile_row(e), column 4 * group() + i in x[e][i].
// mma sees tiles transposed: its result is then laid out as its next operand, and a lane's columns are adjacent.
struct Tile { float x[4][4]; };

INLINE int tile_row(int e) { return 2 * place() + e % 2 + 8 * (e / 2); }

INLINE void unpack_row(float (&row)[4], uint2 packed, float scale) {
    row[0] = scale * first_of(packed.x), row[1] = scale * second_of(packed.x);
    row[2] = scale * first_of(packed.y), row[3] = scale * second_of(packed.y);
}

// As one integer, or the compiler would make two stores of it.
INLINE void store_row(bf16* target, const float (&row)[4]) {
    *(u64*)target = (u64)pack(row[2], row[3]) << 32 | pack(row[0], row[1]);
}

// 16 x 16 in BF16. A lane holds row group() + 8 * (b % 2), two columns from 2 * place() + 8 * (b / 2) in blocks[b].
struct Matrix { u32 blocks[4]; };

// A float32 matrix as the sum of two in BF16.
struct SplitMatrix { Matrix high, low; };

struct SplitTile { SplitMatrix halves[2]; };

INLINE void split_pair(SplitMatrix& matrix, int b, float first, float second) {
    const u32 high = matrix.high.blocks[b] = pack(first, second);
    matrix.low.blocks[b] = pack(first - first_of(high), second - second_of(high));
}

INLINE SplitTile split(const Tile& tile) {
    SplitTile result;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        split_pair(result.halves[i / 2], i % 2, tile.x[0][i], tile.x[1][i]);
        split_pair(result.halves[i / 2], i % 2 + 2, tile.x[2][i], tile.x[3][i]);
    }
    return result;
}

template <bool TRANSPOSE = false, int PITCH>
INLINE Matrix load_matrix(const bf16 (*rows)[PITCH], int row, int column) {
    const int odd = lane() / 8 % 2 * 8, late = lane() / 16 * 8;
    Matrix matrix;
    load_blocks<TRANSPOSE>(
        matrix.blocks, &rows[row + lane() % 8 + (TRANSPOSE ? late : odd)][column + (TRANSPOSE ? odd : late)]);
    return matrix;
}

template <int PITCH>
INLINE SplitMatrix load_split_matrix(const float (*rows)[PITCH], int row, int column) {
    SplitMatrix matrix;
#pragma unroll
    for (int b = 0; b < 4; b++) {
        const float2 pair = *(const float2*)&rows[row + group() + b % 2 * 8][column + 2 * place() + b / 2 * 8];
        split_pair(matrix, b, pair.x, pair.y);
    }
    return matrix;
}

template <bool LOW>
INLINE void add_part(Tile& sum, const Matrix& matrix, const SplitTile& tile) {
#pragma unroll
    for (int n = 0; n < 4; n++) {
        const int e = n / 2 * 2, i = n % 2 * 2;
        const SplitMatrix& half = tile.halves[i / 2];
        mma(sum.x[e][i], sum.x[e + 1][i], sum.x[e][i + 1], sum.x[e + 1][i + 1], (LOW ? half.low : half.high).blocks,
            matrix.blocks[e / 2], matrix.blocks[e / 2 + 2]);
    }
}

// sum += matrix tile
INLINE void add_product(Tile& sum, const Matrix& matrix, const SplitTile& tile) {
    add_part<false>(sum, matrix, tile);
    add_part<true>(sum, matrix, tile);
}

INLINE void add_product(Tile& sum, const SplitMatrix& matrix, const SplitTile& tile) {
    add_product(sum, matrix.high, tile);
    add_part<false>(sum, matrix.low, tile);
}

// sum += x y'. A lane holds row group() + 8 * h, column tile_row(e) in sum[h][e].
INLINE void add_gram(float (&sum)[2][4], const Matrix& x, const Matrix& y) {
    mma(sum[0][0], sum[0][1], sum[1][0], sum[1][1], x.blocks, y.blocks[0], y.blocks[2]);
    mma(sum[0][2], sum[0][3], sum[1][2], sum[1][3], x.blocks, y.blocks[1], y.blocks[3]);
}
