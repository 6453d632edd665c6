// The end of one token's expert layer: the down matrices of BRANCHES experts, their mixture and the residual.
// The picked experts come first, then the shared one if it has their shape. The bits are those of
// product_vector.cu followed by combine.cu. If they are streamed, the CPU has computed the branches whose tiles
// have no weights.

// Warp w works for branch `w % BRANCHES`.
#define TEAMS (WARPS / BRANCHES)
#define BLOCK_ROWS (TEAMS * STEPS * ROWS)

KERNEL {
    SHARED_ARRAY(uint4, ring, RING_QUADS);
    SHARED_ARRAY(uint4, staged, INPUT_QUADS);
    SHARED_ARRAY(float, partials, PARTIALS);
    SHARED_ARRAY(float, results, BRANCHES * BLOCK_ROWS);
    SHARED_ARRAY(float, mixture, TOP_K);
    SHARED_ARRAY(float, biases, BIASED ? BRANCHES * BLOCK_ROWS : 1);
    SHARED_ARRAY(u32, is_helped, BRANCHES);
    u32 member = THREAD_ID, lane = member % 32, branch = member / 32 % BRANCHES;
    u32 block_row = BLOCK_ID.y * BLOCK_ROWS, first = member / 32 / BRANCHES * STEPS * ROWS;

    // The picks were final when this kernel was admitted.
    u32 own_tile = IS_STREAMED ? branch : branch < TOP_K ? a.picks[2 * branch] : EXPERTS;
    Stream stream = {tile_at(a, own_tile), block_row + first, ROWS, member, ring};
    bool has_weights = !IS_STREAMED || stream.tile.weights != nullptr;
    if (has_weights) open_stream(a, stream);
    for (u32 row = first + lane; BIASED && has_weights && row < first + STEPS * ROWS; row += 32) {
        biases[branch * BLOCK_ROWS + row] = stream.tile.bias[smaller(block_row + row, (u32)a.rows - 1)];
    }
    if (member < 32 * BRANCHES && lane == 0) is_helped[branch] = has_weights ? 0 : 1;
    if (member < TOP_K) {
        float weight = float_of(a.picks[2 * member + 1]);
        mixture[member] = a.expert_scales != nullptr ? weight * a.expert_scales[a.picks[2 * member]] : weight;
    }
    await_inputs();
    admit_next();

    u32 own_row = block_row + member;
    bool writes = member < BLOCK_ROWS && own_row < a.rows;
    float residual = ADDS && writes ? a.output[own_row] : 0.0f;
    float shared_output = a.shared_output != nullptr && writes ? a.shared_output[own_row] : 0.0f;
    float shared_gate = a.shared_gate != nullptr ? *a.shared_gate : 0.0f;
    convert_row(a.input, a.norm, staged, partials, member);
    block_barrier();
    Operands operands;
    operands.inputs[0] = staged;
    operands.first_run = branch * (COLUMNS / 16);
    UNROLL_BY_FOUR for (u32 step = 0; step < STEPS && has_weights; step++) {
        Sums sums = multiply_step(a, stream, step, operands);
        float sum = fold(sums, 0, lane);
        if (lane % (32 / ROWS) == 0) results[branch * BLOCK_ROWS + first + step * ROWS + lane * ROWS / 32] = sum;
    }
    block_barrier();

    if (writes) {
        float sum = 0.0f, shared_weight = a.shared_gate != nullptr ? sigmoid(shared_gate) : 1.0f;
        UNROLL for (u32 i = 0; i < BRANCHES; i++) {
            float output;
            if (IS_STREAMED && is_helped[i] != 0) {
                output = a.routed_output[i * HIDDEN + own_row];
            } else {
                output = results[i * BLOCK_ROWS + member];
                if (BIASED) output += biases[i * BLOCK_ROWS + member];
            }
            sum = fma(output, i < TOP_K ? mixture[i % TOP_K] : shared_weight, sum);
        }
        if (a.shared_output != nullptr) sum = fma(shared_output, shared_weight, sum);
        a.output[own_row] = ADDS ? fma(sum, RESIDUAL_SCALE, residual) : sum;
    }
}
