// The operations of `Map` in view.rs. A block takes one run of one token: all of it if MAP sums over the run, and
// otherwise a value for each thread.

#define MAP_COPY 0
#define MAP_SILU 1
#define MAP_ADD 2
#define MAP_SIGMOID_GATE 3
#define MAP_SILU_GATE 4
#define MAP_INJECT 5
#define MAP_BLEND 6
#define MAP_NORM 7
#define MAP_UNIT 8
#define MAP_MATCH 9

struct Operand {
    DEVICE float* values;
    u32 stride, step, runs, len;
};

struct Arguments {
    Operand to, from, gates;
    // Null if there are none.
    DEVICE const float* weights;
    // If not null, the `Token`s of heads.h whose rows are read.
    DEVICE const uint4* tokens;
    u32 weight_count, scale_bits;
};

INLINE DEVICE float* run_at(CONSTANT Operand& operand, u64 row, u32 run) {
    return operand.values + row * operand.stride + run % operand.runs * operand.step;
}

KERNEL {
    await_inputs();
    admit_next();
    u32 row = a.tokens != nullptr ? a.tokens[BLOCK_ID.x].x : BLOCK_ID.x, run = BLOCK_ID.y, len = a.from.len;
    DEVICE const float* x = run_at(a.from, row, run);
    DEVICE const float* g = run_at(a.gates, row, run);
    DEVICE float* y = run_at(a.to, BLOCK_ID.x, run);
#if MAP >= MAP_NORM
    SHARED_ARRAY(float, partials, WARPS);
    float sum = 0.0f;
    for (u32 i = THREAD_ID; i < len; i += THREADS) sum = fma(x[i], g[i], sum);
    sum = block_sum(sum, partials, THREAD_ID);
    if (MAP == MAP_MATCH) {
        float root = sqrt(fmax(fabs(sum) / sqrt((float)len), 1e-6f));
        if (THREAD_ID == 0) *y = sum > 0.0f ? root : sum < 0.0f ? -root : sum;
        return;
    }
    float scale = norm_factor(sum, MAP == MAP_UNIT ? 1 : len);
    u32 first = a.weights != nullptr ? run * len % a.weight_count : 0;
    for (u32 i = THREAD_ID; i < len; i += THREADS) y[i] = x[i] * scale * (a.weights != nullptr ? a.weights[first + i] : 1.0f);
#else
    u32 i = BLOCK_ID.z * THREADS + THREAD_ID, gate = a.gates.len == 1 ? 0 : i;
    if (i >= len) return;
    float scale = float_of(a.scale_bits);
    if (MAP == MAP_COPY) y[i] = x[i];
    if (MAP == MAP_SILU) y[i] = silu(scale * x[i]);
    if (MAP == MAP_ADD) y[i] = (y[i] + x[i]) * scale;
    if (MAP == MAP_SIGMOID_GATE) y[i] = x[i] * sigmoid(g[gate]);
    if (MAP == MAP_SILU_GATE) y[i] = x[i] * silu(g[gate]);
    if (MAP == MAP_INJECT) y[i] = fma(x[i], 2.0f * sigmoid(scale * g[gate]), y[i]);
    if (MAP == MAP_BLEND) {
        float sum = 0.0f;
        for (run = 0; run < a.from.runs; run++) {
            sum = fma(run_at(a.from, row, run)[i], sigmoid(run_at(a.gates, row, run)[gate]), sum);
        }
        y[i] = sum / (float)a.from.runs;
    }
#endif
}
