// What every matrix product shares: its arguments, its tiles of up to TOKENS tokens, and what becomes of a result.

// TILES_DIRECT: consecutive tokens and one matrix.
// TILES_LISTED: a list of experts and of the branches routed to them. A branch is `token * TOP_K + rank`.
// The shared expert's follow all of those, one for each token. With PER_TOKEN, a token's branches share its input.
// TILES_PICKED: one token. The list holds every expert, then the shared one, and the router's logits pick from it.
// TILES_HEADS: as TILES_DIRECT, for each of HEADS matrices. A row is `token * HEADS + head`.
// TILES_GIVEN: one token. The arguments hold GIVEN tiles, of experts that the host has found in their slots.
// TILES_ANSWERED: the same, but listen.cu has left a tile for each branch.
#define TILES_DIRECT 0
#define TILES_LISTED 1
#define TILES_PICKED 2
#define TILES_HEADS 3
#define TILES_GIVEN 4
#define TILES_ANSWERED 5
#define IS_STREAMED (TILES == TILES_GIVEN || TILES == TILES_ANSWERED)
#define GIVEN (TOP_K + 1)

// With BIASED, a product includes its bias.
// THEN_STORE: output = scale * product.
// THEN_ADD: output += scale * product.
// THEN_GATE: output = gated(product, the product with `up`). The two matrices take turns as the product's rows.
// THEN_UP: output = gated(output, product), for a gate and an up matrix of different formats.
#define THEN_STORE 0
#define THEN_ADD 1
#define THEN_GATE 2
#define THEN_UP 3
#define MATRICES (THEN == THEN_GATE ? 2 : 1)

// Weights that a later kernel reads, and how many of their bytes each block asks the second-level cache for.
struct Forecast {
    Bytes start;
    u64 bytes;
};

struct Arguments {
    Bytes weights;
    Bytes up;
    DEVICE const float* bias;
    DEVICE const float* up_bias;
    DEVICE const uint4* input;
    DEVICE const uint4* norm;
    DEVICE float* output;
    u64 rows, output_stride, tokens, scale_bits;
    DEVICE const Tile* tiles;
    DEVICE const u32* order;
    DEVICE const float* logits;
    DEVICE const float* selection_bias;
    // For down.cu, an expert and a weight for each rank. With TILES_PICKED, the kernel before it writes them.
    DEVICE volatile u32* picks;
    // For down.cu: the rows that the CPU has computed, and three that may be null.
    DEVICE const float* routed_output;
    DEVICE const float* shared_output;
    DEVICE const float* shared_gate;
    DEVICE const float* expert_scales;
#if TILES == TILES_GIVEN
    Tile given[GIVEN];
#elif FORECASTS > 0
    Forecast forecasts[FORECASTS];
#endif
};

INLINE Tile tile_at(CONSTANT Arguments& a, u32 index) {
#if TILES == TILES_LISTED || TILES == TILES_PICKED
    DEVICE const Tile* at = a.tiles + index;
    Tile tile = {at->weights, at->up, BIASED ? at->bias : nullptr, BIASED ? at->up_bias : nullptr, at->first, at->count};
#elif TILES == TILES_ANSWERED
    // Volatile, because a kernel may read it before `await_inputs`, when a cache could hold an older layer's.
    DEVICE const volatile Tile* at = a.tiles + index;
    Tile tile = {at->weights, at->up, BIASED ? at->bias : nullptr, BIASED ? at->up_bias : nullptr, index, 1};
#elif TILES == TILES_GIVEN
    CONSTANT Tile* at = &a.given[index];
    Tile tile = {at->weights, at->up, at->bias, at->up_bias, at->first, 1};
#else
    u32 head = index % HEADS, first = index / HEADS * TOKENS, count = smaller((u32)a.tokens - first, TOKENS);
    Tile tile = {a.weights + head * a.rows * ROW_BYTES, a.up, a.bias, a.up_bias, first * HEADS + head, count};
#endif
    return tile;
}

// Tokens past the end of a tile, and rows past the end of a matrix, repeat the last one.
INLINE u32 output_row(CONSTANT Arguments& a, Tile tile, u32 token) {
    u32 index = tile.first + smaller(token, tile.count - 1) * HEADS;
    return TILES == TILES_LISTED ? a.order[index] : index;
}

INLINE u64 input_row(CONSTANT Arguments& a, Tile tile, u32 token) {
    if (TILES == TILES_PICKED || IS_STREAMED) return 0;
    u32 row = output_row(a, tile, token), routed = (u32)a.tokens * TOP_K;
    return !PER_TOKEN ? row : row < routed ? row / TOP_K : row - routed;
}

INLINE Bytes weight_row(CONSTANT Arguments& a, Tile tile, u32 row) {
    Bytes matrix = row % MATRICES == 0 ? tile.weights : tile.up;
    return matrix + (u64)smaller(row / MATRICES, (u32)a.rows - 1) * ROW_BYTES;
}

// Copies start at multiples of 16 bytes. This is how far `at` is past one, if it moves in rows and in steps of so many bytes.
INLINE u32 skew_of(Bytes at, u32 step = 0) { return ROW_BYTES % 16 == 0 && step % 16 == 0 ? 0 : (u32)(u64)at & 15; }

// NONLINEARITY counts as `Nonlinearity` does in shape.rs.
INLINE float gated(float gate, float up) {
    if (NONLINEARITY == 0) return silu(gate) * up;
    if (NONLINEARITY == 1) return gate * sigmoid(1.595769f * gate * (1.0f + 0.044715f * gate * gate)) * up;
    gate = gate > 7.0f ? 7.0f : gate;
    return gate * sigmoid(1.702f * gate) * ((up > 7.0f ? 7.0f : up < -7.0f ? -7.0f : up) + 1.0f);
}

// `out` is the token's row.
INLINE void deliver(CONSTANT Arguments& a, Tile tile, DEVICE float* out, u32 row, float product, float up) {
    float scale = float_of((u32)a.scale_bits);
    if (BIASED) product += tile.bias[row];
    if (THEN == THEN_STORE) out[row] = product * scale;
    if (THEN == THEN_ADD) out[row] = fma(product, scale, out[row]);
    if (THEN == THEN_GATE) out[row] = gated(product, BIASED ? up + tile.up_bias[row] : up);
    if (THEN == THEN_UP) out[row] = gated(out[row], product);
}
