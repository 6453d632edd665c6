// Sums a token's BRANCHES routed outputs in rank order, then its shared output if there is one. With ADDS, the output is
// the residual, and the sum is added to it.

#define DROPPED (~0u)

struct Pick {
    u32 expert;
    float weight;
};

struct Arguments {
    DEVICE const uint4* routed;
    // These three may be null.
    DEVICE const float* expert_scales;
    DEVICE const uint4* shared_output;
    DEVICE const float* shared_gates;
    DEVICE const Pick* picks;
    DEVICE float* output;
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
        float weight = a.picks[branch].weight;
        if (a.expert_scales != nullptr) weight *= a.expert_scales[a.picks[branch].expert];
        UNROLL for (u32 i = 0; i < 4; i++) sums.at[i] = fma(outputs.at[i], weight, sums.at[i]);
    }
    if (a.shared_output != nullptr) {
        Floats outputs = floats_of(a.shared_output[token * (HIDDEN / 4) + quad]);
        float weight = a.shared_gates != nullptr ? sigmoid(a.shared_gates[token]) : 1.0f;
        UNROLL for (u32 i = 0; i < 4; i++) sums.at[i] = fma(outputs.at[i], weight, sums.at[i]);
    }
    DEVICE float* out = a.output + token * HIDDEN + 4 * quad;
    UNROLL for (u32 i = 0; i < 4; i++) out[i] = ADDS ? fma(sums.at[i], RESIDUAL_SCALE, out[i]) : sums.at[i];
}
