// A causal convolution. A thread takes one channel of SLICE tokens. The state has a row for each of REACH positions.
// The first UNITS blocks of a row scale their results to a length of 1.

#define REACH ((TAPS - 1) * DILATION)

// `index` counts the state's rows, then the stretch's.
INLINE float input_at(CONSTANT Arguments& a, Stretch stretch, u32 index, u32 channel) {
    if (index >= REACH) return a.input[(u64)(stretch.row + index - REACH) * INPUT_STRIDE + channel];
    return stretch.from != nullptr ? stretch.from[a.place + index * CHANNELS + channel] : 0.0f;
}

KERNEL {
    SHARED_ARRAY(float, squares, SLICE * WARPS);
    // A prompt's delta rule has few, long blocks. If they start early, they crowd the first multiprocessors that come free.
    if (SLICE == 1) admit_next();
    Stretch stretch = stretch_at(a, BLOCK_ID.x);
    u32 channel = BLOCK_ID.y * THREADS + THREAD_ID, first = BLOCK_ID.z * SLICE;
    if (first == 0 && channel < CHANNELS) {
        if (WEIGHTED) prefetch_line((Bytes)(a.weights + channel * TAPS));
        for (u32 row = 0; row < REACH && stretch.from != nullptr; row++) {
            prefetch_line((Bytes)(stretch.from + a.place + row * CHANNELS + channel));
        }
    }
    await_inputs();
    if (channel >= CHANNELS || first >= stretch.tokens) return;
    u32 count = smaller(SLICE, stretch.tokens - first);
    bool is_unit = BLOCK_ID.y < UNITS;
    float inputs[SLICE + REACH], results[SLICE], latest[REACH + 1];
    UNROLL for (u32 row = 0; row < SLICE + REACH; row++) {
        inputs[row] = input_at(a, stretch, first + smaller(row, count + REACH - 1), channel);
    }
    UNROLL for (u32 row = 0; row < REACH; row++) {
        if (first == 0) latest[row] = input_at(a, stretch, stretch.tokens + row, channel);
    }
    UNROLL for (u32 token = 0; token < SLICE; token++) {
        float sum = 0.0f;
        UNROLL for (u32 tap = 0; tap < TAPS; tap++) {
            float weight = WEIGHTED ? a.weights[channel * TAPS + tap] : 1.0f / (float)TAPS;
            sum = fma(weight, inputs[token + tap * DILATION], sum);
        }
        results[token] = WEIGHTED ? silu(sum) : sum;
        if (is_unit) sum = warp_sum(results[token] * results[token]);
        if (is_unit && THREAD_ID % 32 == 0) squares[token * WARPS + THREAD_ID / 32] = sum;
    }
    if (is_unit) block_barrier();
    UNROLL for (u32 token = 0; token < SLICE; token++) {
        if (token >= count) continue;
        if (is_unit) {
            float sum = 0.0f;
            UNROLL for (u32 warp = 0; warp < WARPS; warp++) sum += squares[token * WARPS + warp];
            results[token] *= norm_factor(sum, 1);
        }
        a.output[(u64)(stretch.row + first + token) * CHANNELS + channel] = results[token];
    }
    UNROLL for (u32 row = 0; row < REACH; row++) {
        if (first == 0) stretch.to[a.place + row * CHANNELS + channel] = latest[row];
    }
}
