// The delta rule. Eight lanes take one value dimension of one head through all tokens, with its state in registers.
// A head's state is `[value dimension][key dimension]`.

#define QUADS (HEAD_SIZE / 32)
#define KEY_WIDTH (KEY_HEADS * HEAD_SIZE)
#define VALUE_WIDTH (VALUE_HEADS * HEAD_SIZE)
#define CHANNELS (2 * KEY_WIDTH + VALUE_WIDTH)
#define QKV_WIDTH (CHANNELS + VALUE_WIDTH + 2 * VALUE_HEADS)
// So many betas lie together, and then their alphas.
#define BETAS (GROUPED ? VALUE_HEADS / KEY_HEADS : VALUE_HEADS)
// The tokens whose inputs are in shared memory at once. Each has its query, its key and the block's values.
#define SPAN (HEAD_SIZE > 128 ? 8 : 16)
#define TOKEN_QUADS (HEAD_SIZE / 2 + THREADS / 32)

INLINE float team_sum(THREAD const float* four) {
    float value = (four[0] + four[1]) + (four[2] + four[3]);
    UNROLL for (u32 mask = 4; mask > 0; mask /= 2) value += exchange(value, mask);
    return value;
}

KERNEL {
    SHARED_ARRAY(uint4, staged, SPAN * TOKEN_QUADS);
    admit_next();
    Stretch stretch = stretch_at(a, BLOCK_ID.x);
    u32 lane = THREAD_ID % 32, part = lane % 8, head = BLOCK_ID.y, column = (BLOCK_ID.z * THREADS + THREAD_ID) / 8;
    u32 key_head = GROUPED ? head / BETAS : head % KEY_HEADS;
    u64 own = a.place + (head * HEAD_SIZE + column) * HEAD_SIZE;
    if (stretch.from != nullptr && part < QUADS) prefetch_line((Bytes)(stretch.from + own + 32 * part));
    if (THREAD_ID < 2) prefetch_line((Bytes)((THREAD_ID == 0 ? a.weights : a.alpha_bias) + head));
    await_inputs();
    Floats state[QUADS];
    UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
        state[quad] = floats_of(quad_of(0, 0, 0, 0));
        if (stretch.from != nullptr) state[quad] = floats_of(((DEVICE const uint4*)(stretch.from + own))[8 * quad + part]);
    }
    for (u32 first = 0; first < stretch.tokens; first += SPAN) {
        u32 count = smaller(SPAN, stretch.tokens - first);
        uint4 quads[CEIL_DIV(SPAN * TOKEN_QUADS, THREADS)];
        UNROLL for (u32 i = 0; i < SPAN * TOKEN_QUADS; i += THREADS) {
            u32 token = smaller((i + THREAD_ID) / TOKEN_QUADS, count - 1), at = (i + THREAD_ID) % TOKEN_QUADS * 4;
            u32 head_start = at < 2 * HEAD_SIZE ? at / HEAD_SIZE * KEY_WIDTH + key_head * HEAD_SIZE
                                                : 2 * KEY_WIDTH + head * HEAD_SIZE + BLOCK_ID.z * THREADS / 8;
            u64 row = stretch.row + first + token;
            quads[i / THREADS] = *(DEVICE const uint4*)(a.input + row * CHANNELS + head_start + at % HEAD_SIZE);
        }
        // Each lane works out the gates of one token.
        u64 gated_row = stretch.row + smaller(first + lane, stretch.tokens - 1);
        DEVICE const float* gates = a.qkv + gated_row * QKV_WIDTH + CHANNELS + VALUE_WIDTH + head / BETAS * BETAS + head;
        float alpha = gates[BETAS] + a.alpha_bias[head], betas = sigmoid(gates[0]);
        float decays = exp(a.weights[head] * (fmax(alpha, 0.0f) + log(1.0f + exp(-fabs(alpha)))));
        block_barrier();
        UNROLL for (u32 i = 0; i < SPAN * TOKEN_QUADS; i += THREADS) {
            if (i + THREAD_ID < SPAN * TOKEN_QUADS) staged[i + THREAD_ID] = quads[i / THREADS];
        }
        block_barrier();
        // A token's result and the next one's loads then overlap the chain of states.
        UNROLL_BY_FOUR for (u32 step = 0; step < count; step++) {
            u64 row = stretch.row + first + step;
            SHARED const uint4* queries = staged + step * TOKEN_QUADS + part;
            float value = ((SHARED const float*)(staged + step * TOKEN_QUADS + HEAD_SIZE / 2))[THREAD_ID / 8];
            float decay = float_of(shuffle(bits_of(decays), step)), beta = float_of(shuffle(bits_of(betas), step));
            Floats key[QUADS], query[QUADS];
            // Four short chains, as a token waits for the one before it.
            float recalled[4] = {0.0f, 0.0f, 0.0f, 0.0f}, results[4] = {0.0f, 0.0f, 0.0f, 0.0f};
            UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
                key[quad] = floats_of(queries[HEAD_SIZE / 4 + 8 * quad]), query[quad] = floats_of(queries[8 * quad]);
                UNROLL for (u32 i = 0; i < 4; i++) recalled[i] = fma(state[quad].at[i], key[quad].at[i], recalled[i]);
            }
            float delta = fma(team_sum(recalled), -decay, value) * beta;
            UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
                UNROLL for (u32 i = 0; i < 4; i++) {
                    state[quad].at[i] = fma(key[quad].at[i], delta, state[quad].at[i] * decay);
                    results[i] = fma(state[quad].at[i], query[quad].at[i], results[i]);
                }
            }
            float result = team_sum(results) * (1.0f / sqrt((float)HEAD_SIZE));
            if (part == 0) a.output[row * VALUE_WIDTH + head * HEAD_SIZE + column] = result;
        }
    }
    UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
        Floats four = state[quad];
        ((DEVICE uint4*)(stretch.to + own))[8 * quad + part] =
            quad_of(bits_of(four.at[0]), bits_of(four.at[1]), bits_of(four.at[2]), bits_of(four.at[3]));
    }
}
