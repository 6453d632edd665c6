// The operations of `Map` in view.rs. A team of LANES threads, a warp or the whole block, takes one run of one token:
// all of it if MAP sums over the run, and otherwise SLICE values. GATE, unless it is 0, is a gate that follows a norm.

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

INLINE float gated(u32 map, float value, float gate) { return value * (map == MAP_SILU_GATE ? silu(gate) : sigmoid(gate)); }

// The new value `i` of a run, for the operations that sum over none.
INLINE float mapped(CONSTANT Arguments& a, u32 row, u32 i, DEVICE const float* x, DEVICE const float* y,
                    DEVICE const float* g) {
    u32 gate = a.gates.len == 1 ? 0 : i;
    float scale = float_of(a.scale_bits), sum = 0.0f;
    if (MAP == MAP_COPY) return x[i];
    if (MAP == MAP_SILU) return silu(scale * x[i]);
    if (MAP == MAP_ADD) return (y[i] + x[i]) * scale;
    if (MAP == MAP_SIGMOID_GATE || MAP == MAP_SILU_GATE) return gated(MAP, x[i], g[gate]);
    if (MAP == MAP_INJECT) return fma(x[i], 2.0f * sigmoid(scale * g[gate]), y[i]);
    for (u32 run = 0; run < a.from.runs; run++) {
        sum = fma(run_at(a.from, row, run)[i], sigmoid(run_at(a.gates, row, run)[gate]), sum);
    }
    return sum / (float)a.from.runs;
}

// A thread's share of a norm's weights, which begin at `first`, and of its gates.
INLINE void read_slice(CONSTANT Arguments& a, u32 first, DEVICE const float* g, u32 start, THREAD float* weights,
                       THREAD float* gates) {
    UNROLL for (u32 j = 0; j < SLICE / LANES; j++) {
        u32 i = smaller(start + j * LANES, a.from.len - 1);
        weights[j] = a.weights != nullptr ? a.weights[first + i] : 1.0f;
        gates[j] = GATE != 0 ? g[a.gates.len == 1 ? 0 : i] : 0.0f;
    }
}

KERNEL {
    admit_next();
    if (MAP == MAP_NORM && a.weights != nullptr && BLOCK_ID.x + BLOCK_ID.y == 0 && THREAD_ID < 32) {
        prefetch((Bytes)a.weights, 4 * a.weight_count, THREAD_ID);
    }
    await_inputs();
    u32 row = a.tokens != nullptr ? a.tokens[BLOCK_ID.x].x : BLOCK_ID.x, len = a.from.len;
    u32 run = BLOCK_ID.y * (THREADS / LANES) + THREAD_ID / LANES, member = THREAD_ID % LANES;
    if (run >= a.to.runs) return;
    DEVICE const float* x = run_at(a.from, row, run);
    DEVICE const float* g = run_at(a.gates, row, run);
    DEVICE float* y = run_at(a.to, BLOCK_ID.x, run);
#if MAP >= MAP_NORM
    SHARED_ARRAY(float, partials, WARPS);
    u32 first = a.weights != nullptr ? run * len % a.weight_count : 0;
    // These loads overlap those of the sum. Most runs are one slice.
    float weights[SLICE / LANES], gates[SLICE / LANES];
    read_slice(a, first, g, member, weights, gates);
    float sum = 0.0f;
    for (u32 start = member; start < len; start += SLICE) {
        UNROLL for (u32 j = 0; j < SLICE; j += LANES) {
            u32 i = smaller(start + j, len - 1);
            float next = fma(x[i], MAP == MAP_MATCH ? g[i] : x[i], sum);
            sum = start + j < len ? next : sum;
        }
    }
    sum = LANES == 32 ? warp_sum(sum) : block_sum(sum, partials, member);
    if (MAP == MAP_MATCH) {
        float root = sqrt(fmax(fabs(sum) / sqrt((float)len), 1e-6f));
        if (member == 0) *y = sum > 0.0f ? root : sum < 0.0f ? -root : sum;
        return;
    }
    float scale = norm_factor(sum, MAP == MAP_UNIT ? 1 : len);
    for (u32 start = member; start < len; start += SLICE) {
        float results[SLICE / LANES];
        if (start != member) read_slice(a, first, g, start, weights, gates);
        UNROLL for (u32 j = 0; j < SLICE / LANES; j++) {
            results[j] = x[start + j * LANES < len ? start + j * LANES : start] * scale * weights[j];
            if (GATE != 0) results[j] = gated(GATE, results[j], gates[j]);
        }
        UNROLL for (u32 j = 0; j < SLICE; j += LANES) {
            if (start + j < len) y[start + j] = results[j / LANES];
        }
    }
#else
    // All values are read before any is written, so that their loads overlap.
    float results[SLICE / LANES];
    UNROLL for (u32 j = 0; j < SLICE / LANES; j++) {
        u32 i = smaller(BLOCK_ID.z * SLICE + j * LANES + member, len - 1);
        results[j] = mapped(a, row, i, x, y, g);
    }
    UNROLL for (u32 j = 0; j < SLICE / LANES; j++) {
        u32 i = BLOCK_ID.z * SLICE + j * LANES + member;
        if (i < len) y[i] = results[j];
    }
#endif
}
