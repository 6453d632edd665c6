// A causal convolution. A thread takes one channel of SLICE tokens. The state has a row for each of REACH positions.

#define REACH ((TAPS - 1) * DILATION)

// `index` counts the state's rows, then the stretch's.
INLINE float input_at(CONSTANT Arguments& a, Stretch stretch, u32 index, u32 channel) {
    if (index >= REACH) return a.input[(u64)(stretch.row + index - REACH) * INPUT_STRIDE + channel];
    return stretch.from != nullptr ? stretch.from[a.place + index * CHANNELS + channel] : 0.0f;
}

KERNEL {
    admit_next();
    Stretch stretch = stretch_at(a, BLOCK_ID.x);
    u32 channel = BLOCK_ID.y * THREADS + THREAD_ID, first = BLOCK_ID.z * SLICE;
    if (first == 0 && channel < CHANNELS) {
        if (WEIGHTED) prefetch_line((Bytes)(a.weights + channel * TAPS));
        for (u32 row = 0; row < REACH && stretch.from != nullptr; row++) {
            prefetch_line((Bytes)(stretch.from + a.place + row * CHANNELS + channel));
        }
    }
    await_inputs();
    if (channel >= CHANNELS) return;
    for (u32 token = first; token < smaller(first + SLICE, stretch.tokens); token++) {
        float sum = 0.0f;
        UNROLL for (u32 tap = 0; tap < TAPS; tap++) {
            float weight = WEIGHTED ? a.weights[channel * TAPS + tap] : 1.0f / (float)TAPS;
            sum = fma(weight, input_at(a, stretch, token + tap * DILATION, channel), sum);
        }
        a.output[(u64)(stretch.row + token) * CHANNELS + channel] = WEIGHTED ? silu(sum) : sum;
    }
    for (u32 row = 0; row < REACH && first == 0; row++) {
        stretch.to[a.place + row * CHANNELS + channel] = input_at(a, stretch, stretch.tokens + row, channel);
    }
}
