// Adds a token's BRANCHES routed outputs in rank order, then its shared output if there is one, to the residual.

#define DROPPED (~0u)

struct Pick {
    u32 expert;
    float weight;
};

struct Arguments {
    DEVICE const uint4* routed;
    DEVICE const uint4* shared_output;
    DEVICE const Pick* picks;
    DEVICE float* residual;
};

KERNEL {
    await_inputs();
    admit_next();
    u64 token = BLOCK_ID.x;
    u32 quad = BLOCK_ID.y * THREADS + THREAD_ID;
    if (quad >= HIDDEN / 4) return;
    Floats sums = {{0.0f, 0.0f, 0.0f, 0.0f}};
    UNROLL for (int rank = 0; rank < BRANCHES; rank++) {
        u64 branch = token * BRANCHES + rank;
        Floats outputs = floats_of(a.routed[branch * (HIDDEN / 4) + quad]);
        if (a.picks[branch].expert == DROPPED) continue;
        UNROLL for (u32 i = 0; i < 4; i++) sums.at[i] = fma(outputs.at[i], a.picks[branch].weight, sums.at[i]);
    }
    if (a.shared_output != nullptr) {
        Floats outputs = floats_of(a.shared_output[token * (HIDDEN / 4) + quad]);
        UNROLL for (u32 i = 0; i < 4; i++) sums.at[i] += outputs.at[i];
    }
    DEVICE float* residual = a.residual + token * HIDDEN + 4 * quad;
    UNROLL for (u32 i = 0; i < 4; i++) residual[i] = fma(sums.at[i], RESIDUAL_SCALE, residual[i]);
}
