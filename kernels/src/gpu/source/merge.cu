// Joins the runs of attend_split.cu. A block takes one head of one token, and warp w runs w, w + WARPS and so on.
// Warps without a run change no bit, so there may be fewer if none would get two.

#define PER_LANE CEIL_DIV(VALUE_SIZE, 32)
// Runs whose loads overlap.
#define AT_ONCE (MANY_RUNS ? CEIL_DIV(32, PER_LANE + 2) : 1)

KERNEL {
    SHARED_ARRAY(float, merged, WARPS * PART);
    admit_next();
    // The token was final when the projections admitted the kernel before.
    u32 lane = THREAD_ID % 32, warp = THREAD_ID / 32, last = a.tokens[BLOCK_ID.x].position;
    float sink = SINKS ? a.sinks[BLOCK_ID.y] : 0.0f;
    await_inputs();
    u32 runs = last / RUN - earliest(last) / RUN + 1;
    if (has_long_runs(last)) runs = last / LONG_RUN - earliest(last) / LONG_RUN + 1;
    DEVICE const float* parts = parts_of(a, BLOCK_ID.x, BLOCK_ID.y);
    float largest = LOWEST, total = 0.0f, sums[PER_LANE];
    UNROLL for (u32 i = 0; i < PER_LANE; i++) sums[i] = 0.0f;
    for (u32 first = warp; first < runs; first += AT_ONCE * WARPS) {
        float peaks[AT_ONCE], totals[AT_ONCE], values[AT_ONCE][PER_LANE];
        UNROLL for (u32 j = 0; j < AT_ONCE; j++) {
            DEVICE const float* part = parts + smaller(first + j * WARPS, runs - 1) * PART;
            peaks[j] = part[VALUE_SIZE], totals[j] = part[VALUE_SIZE + 1];
            UNROLL for (u32 i = 0; i < PER_LANE; i++) values[j][i] = part[smaller(32 * i + lane, VALUE_SIZE - 1)];
        }
        UNROLL for (u32 j = 0; j < AT_ONCE; j++) {
            if (first + j * WARPS >= runs) break;
            float next = fmax(largest, peaks[j]), kept = exp(largest - next), added = exp(peaks[j] - next);
            largest = next, total = fma(totals[j], added, total * kept);
            UNROLL for (u32 i = 0; i < PER_LANE; i++) sums[i] = fma(values[j][i], added, sums[i] * kept);
        }
    }
    UNROLL for (u32 i = 0; i < PER_LANE; i++) {
        if (32 * i + lane < VALUE_SIZE) merged[warp * PART + 32 * i + lane] = sums[i];
    }
    if (lane == 0) merged[warp * PART + VALUE_SIZE] = largest, merged[warp * PART + VALUE_SIZE + 1] = total;
    block_barrier();

    if (warp >= PER_LANE) return;
    // Lane w works out the share of warp w.
    SHARED const float* own = merged + lane % WARPS * PART;
    largest = warp_max(own[VALUE_SIZE]);
    float share = exp(own[VALUE_SIZE] - largest), all = warp_sum(lane < WARPS ? share * own[VALUE_SIZE + 1] : 0.0f);
    if (SINKS) all += exp(sink - largest);
    UNROLL for (u32 first = 0; first < VALUE_SIZE; first += THREADS) {
        u32 i = first + THREAD_ID;
        float sum = 0.0f;
        UNROLL for (u32 w = 0; w < WARPS; w++) {
            sum = fma(merged[w * PART + smaller(i, VALUE_SIZE - 1)], float_of(shuffle(bits_of(share), w)), sum);
        }
        if (i < VALUE_SIZE) a.output[(u64)BLOCK_ID.x * OUTPUT_WIDTH + BLOCK_ID.y * VALUE_SIZE + i] = sum / all;
    }
}
