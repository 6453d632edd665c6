// A team of LANES lanes shares the columns of ROWS rows at a time, STEPS times. Only LANES affects the bits.
// With BESIDE it shares no data with the kernels that are still running, and waits for them only at its end.

// Such a kernel converts its input while it waits to hear which weights it has.
#define LEARNS_LATE (TILES == TILES_PICKED || TILES == TILES_ANSWERED)
#define TEAM_WARPS (LANES / 32)
#define TEAMS (THREADS / LANES)
#define BLOCK_ROWS (STEPS * TEAMS * ROWS)

INLINE float team_sum(SHARED const float* results, u32 index) {
    float sum = results[index * TEAM_WARPS];
    UNROLL for (u32 warp = 1; warp < TEAM_WARPS; warp++) sum += results[index * TEAM_WARPS + warp];
    return sum;
}

KERNEL {
    SHARED_ARRAY(uint4, ring, RING_QUADS);
    SHARED_ARRAY(float, results, TOKENS * BLOCK_ROWS * TEAM_WARPS);
    u32 member = THREAD_ID, lane = member % 32, block_row = BLOCK_ID.y * BLOCK_ROWS;
    if (NORMED && member < 32 && BLOCK_ID.y == 0) prefetch((Bytes)a.norm, 4 * LENGTH, lane);
    // A list comes from the kernel before. The shared expert is known, so its weights arrive while the router runs.
    if (TILES == TILES_LISTED) await_inputs();
    Tile tile = tile_at(a, TILES == TILES_PICKED ? EXPERTS : BLOCK_ID.x);
    if (TILES == TILES_LISTED && tile.count == 0) return;
    Stream stream = {tile, block_row + member / LANES * ROWS, TEAMS * ROWS, member, ring};
    if (!LEARNS_LATE || (TILES == TILES_PICKED && BLOCK_ID.x == TOP_K)) open_stream(a, stream);
#if FORECASTS > 0
    for (u32 i = member / 32; i < FORECASTS; i += WARPS) {
        prefetch(a.forecasts[i].start + BLOCK_ID.y * a.forecasts[i].bytes, (u32)a.forecasts[i].bytes, lane);
    }
#endif
    if (TILES != TILES_LISTED && !LEARNS_LATE && !BESIDE) await_inputs();
    if (!LEARNS_LATE) admit_next();

    Operands operands;
    operands.first_run = 0;
    operands.count = tile.count;
#if STAGED && TOKENS > 1
    // These rows have been converted already.
    SHARED_ARRAY(uint4, staged, TOKENS * INPUT_QUADS);
    Bytes rows[TOKENS];
    UNROLL for (u32 token = 0; token < TOKENS; token++) {
        rows[token] = (Bytes)(a.input + input_row(a, tile, token) * INPUT_QUADS);
        operands.inputs[token] = staged + token * INPUT_QUADS;
    }
    for (u32 quad = member; quad < INPUT_QUADS; quad += THREADS) {
        uint4 quads[TOKENS];
        UNROLL for (u32 token = 0; token < TOKENS; token++) quads[token] = ((DEVICE const uint4*)rows[token])[quad];
        UNROLL for (u32 token = 0; token < TOKENS; token++) staged[token * INPUT_QUADS + quad] = quads[token];
    }
#elif STAGED
    // With LEARNS_LATE this is the router's input too, which was final when the router admitted this kernel.
    SHARED_ARRAY(uint4, staged, INPUT_QUADS);
    SHARED_ARRAY(float, partials, PARTIALS);
    convert_row(a.input + input_row(a, tile, 0) * (LENGTH / 4), a.norm, staged, partials, member);
    operands.inputs[0] = staged;
#else
    UNROLL for (u32 token = 0; token < TOKENS; token++) {
        operands.inputs[token] = a.input + input_row(a, tile, token) * INPUT_QUADS;
    }
#endif
#if TILES == TILES_PICKED
    SHARED_ARRAY(u32, expert, 1);
    if (member < 32 && BLOCK_ID.y == 0) {
        prefetch((Bytes)a.tiles, sizeof(Tile) * EXPERTS, lane);
        if (a.selection_bias != nullptr) prefetch((Bytes)a.selection_bias, 4 * EXPERTS, lane);
    }
    await_inputs();
    Pick pick = {0, 0.0f};
    if (member < 32 && BLOCK_ID.x < TOP_K) {
        pick = choose(score_experts(a.logits, a.selection_bias, lane), lane);
        if (lane == BLOCK_ID.x) expert[0] = pick.expert;
    }
    block_barrier();
    if (BLOCK_ID.x < TOP_K) {
        stream.tile = tile_at(a, expert[0]);
        open_stream(a, stream);
    }
    // The fence takes as long as the weights do to arrive.
    if (BLOCK_ID.x == 0 && BLOCK_ID.y == 0 && member < TOP_K) {
        a.picks[2 * lane] = pick.expert, a.picks[2 * lane + 1] = bits_of(pick.weight);
        publish();
    }
    tile.first = BLOCK_ID.x, tile.count = 1;
#elif TILES == TILES_ANSWERED
    await_inputs();
    stream.tile = tile_at(a, BLOCK_ID.x);
    if (stream.tile.weights == nullptr) return;
    open_stream(a, stream);
    block_barrier();
#elif STAGED
    block_barrier();
#endif

    // The end of the kernel would otherwise wait for memory.
    if (BIASED && TOKENS == 1 && member * 32 < BLOCK_ROWS / MATRICES + 32) {
        u32 row = smaller(block_row / MATRICES + member * 32, (u32)a.rows - 1);
        prefetch_line((Bytes)(stream.tile.bias + row));
        if (MATRICES == 2) prefetch_line((Bytes)(stream.tile.up_bias + row));
    }
    ROLLED for (u32 step = 0; step < STEPS; step++) {
        u32 first = (step * TEAMS + member / LANES) * ROWS;
        Sums sums = multiply_step(a, stream, step, operands);
        // Any earlier, the down matrices would hold up these weights.
        if (LEARNS_LATE && step + 1 == smaller(2, STEPS)) admit_next();
        UNROLL for (u32 start = 0; start < SUMS; start += FOLDED) {
            u32 index = start + lane * FOLDED / 32, place = index / ROWS * BLOCK_ROWS + first + index % ROWS;
            float sum = fold(sums, start, lane);
            if (lane % (32 / FOLDED) == 0) results[place * TEAM_WARPS + member % LANES / 32] = sum;
        }
    }
    block_barrier();

    // Neighbouring threads write neighbouring results, which matters when they cross the bus as logits.
    for (u32 index = member * MATRICES; index < tile.count * BLOCK_ROWS; index += THREADS * MATRICES) {
        u32 token = index / BLOCK_ROWS, row = (block_row + index % BLOCK_ROWS) / MATRICES;
        float product = team_sum(results, index), up = team_sum(results, index + MATRICES - 1);
        DEVICE float* out = a.output + output_row(a, tile, token) * a.output_stride;
        if (row < a.rows) deliver(a, stream.tile, out, row, product, up);
    }
    if (BESIDE && BLOCK_ID.y == 0) await_inputs();
}
