// What every matrix product shares: its arguments, its tiles of up to TOKENS tokens, and what becomes of a result.

// TILES_DIRECT: consecutive tokens and one matrix.
// TILES_LISTED: the host's list of experts and of the branches routed to them. A branch is `token * TOP_K + rank`.
// TILES_PICKED: one token. The list holds every expert, then the shared one, and the router's logits pick from it.
#define TILES_DIRECT 0
#define TILES_LISTED 1
#define TILES_PICKED 2

// THEN_STORE: output = scale * product.
// THEN_ADD: output += scale * product.
// THEN_GATE: output = silu(product) * the product with `up`. The two matrices take turns as the product's rows.
// THEN_UP: output = silu(output) * product, for a gate and an up matrix of different formats.
#define THEN_STORE 0
#define THEN_ADD 1
#define THEN_GATE 2
#define THEN_UP 3
#define MATRICES (THEN == THEN_GATE ? 2 : 1)

struct Tile {
    Bytes weights;
    Bytes up;
    u32 first, count;
};

struct Arguments {
    Bytes weights;
    Bytes up;
    DEVICE const uint4* input;
    DEVICE const uint4* norm;
    DEVICE float* output;
    u64 rows, output_stride, tokens, scale_bits;
    DEVICE const Tile* tiles;
    DEVICE const u32* order;
    DEVICE const float* logits;
    DEVICE const float* bias;
    DEVICE const float* shared_output;
};

INLINE Tile tile_at(CONSTANT Arguments& a, u32 index) {
#if TILES != TILES_DIRECT
    Tile tile = {a.tiles[index].weights, a.tiles[index].up, a.tiles[index].first, a.tiles[index].count};
#else
    Tile tile = {a.weights, a.up, index * TOKENS, smaller((u32)a.tokens - index * TOKENS, TOKENS)};
#endif
    return tile;
}

// Tokens past the end of a tile, and rows past the end of a matrix, repeat the last one.
INLINE u32 output_row(CONSTANT Arguments& a, Tile tile, u32 token) {
    u32 index = tile.first + smaller(token, tile.count - 1);
    return TILES == TILES_LISTED ? a.order[index] : index;
}

INLINE u64 input_row(CONSTANT Arguments& a, Tile tile, u32 token) {
    return TILES == TILES_PICKED ? 0 : output_row(a, tile, token) / BRANCHES_PER_INPUT;
}

INLINE Bytes weight_row(CONSTANT Arguments& a, Tile tile, u32 row) {
    Bytes matrix = row % MATRICES == 0 ? tile.weights : tile.up;
    return matrix + (u64)smaller(row / MATRICES, (u32)a.rows - 1) * ROW_BYTES;
}

INLINE float swiglu(float gate, float up) { return gate / (1.0f + exp(-gate)) * up; }

INLINE void deliver(CONSTANT Arguments& a, DEVICE float* out, float product, float up) {
    float scale = float_of((u32)a.scale_bits);
    if (THEN == THEN_STORE) *out = product * scale;
    if (THEN == THEN_ADD) *out = fma(product, scale, *out);
    if (THEN == THEN_GATE) *out = swiglu(product, up);
    if (THEN == THEN_UP) *out = swiglu(*out, product);
}
