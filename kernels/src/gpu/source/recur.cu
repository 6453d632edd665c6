// The delta rule. Eight lanes take one value dimension of one head through all tokens, with its state in registers.
// A head's state is `[value dimension][key dimension]`.

#define QUADS (HEAD_SIZE / 32)
#define KEY_WIDTH (KEY_HEADS * HEAD_SIZE)
#define VALUE_WIDTH (VALUE_HEADS * HEAD_SIZE)
#define CHANNELS (2 * KEY_WIDTH + VALUE_WIDTH)
#define QKV_WIDTH (CHANNELS + VALUE_WIDTH + 2 * VALUE_HEADS)
// So many betas lie together, and then their alphas.
#define BETAS (GROUPED ? VALUE_HEADS / KEY_HEADS : VALUE_HEADS)

INLINE float team_sum(float value) {
    UNROLL for (u32 mask = 4; mask > 0; mask /= 2) value += exchange(value, mask);
    return value;
}

KERNEL {
    await_inputs();
    admit_next();
    Stretch stretch = stretch_at(a, BLOCK_ID.x);
    u32 lane = THREAD_ID % 32, part = lane % 8, head = BLOCK_ID.y, column = (BLOCK_ID.z * THREADS + THREAD_ID) / 8;
    u32 key_head = GROUPED ? head / BETAS : head % KEY_HEADS;
    u64 own = a.place + (head * HEAD_SIZE + column) * HEAD_SIZE;
    Floats state[QUADS];
    UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
        state[quad] = floats_of(quad_of(0, 0, 0, 0));
        if (stretch.from != nullptr) state[quad] = floats_of(((DEVICE const uint4*)(stretch.from + own))[8 * quad + part]);
    }
    for (u32 first = 0; first < stretch.tokens; first += 32) {
        // Each lane works out the gates of one token.
        u64 gated_row = stretch.row + smaller(first + lane, stretch.tokens - 1);
        DEVICE const float* gates = a.qkv + gated_row * QKV_WIDTH + CHANNELS + VALUE_WIDTH + head / BETAS * BETAS + head;
        float alpha = gates[BETAS] + a.alpha_bias[head], betas = sigmoid(gates[0]);
        float decays = exp(a.weights[head] * (fmax(alpha, 0.0f) + log(1.0f + exp(-fabs(alpha)))));
        for (u32 step = 0; step < smaller(32, stretch.tokens - first); step++) {
            u64 row = stretch.row + first + step;
            DEVICE const float* heads = a.input + row * CHANNELS;
            DEVICE const uint4* queries = (DEVICE const uint4*)(heads + key_head * HEAD_SIZE) + part;
            float value = heads[2 * KEY_WIDTH + head * HEAD_SIZE + column];
            float decay = float_of(shuffle(bits_of(decays), step)), beta = float_of(shuffle(bits_of(betas), step));
            Floats key[QUADS], query[QUADS];
            float recalled = 0.0f, result = 0.0f;
            UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
                key[quad] = floats_of(queries[KEY_WIDTH / 4 + 8 * quad]), query[quad] = floats_of(queries[8 * quad]);
                UNROLL for (u32 i = 0; i < 4; i++) recalled = fma(state[quad].at[i], key[quad].at[i], recalled);
            }
            float delta = fma(team_sum(recalled), -decay, value) * beta;
            UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
                UNROLL for (u32 i = 0; i < 4; i++) {
                    state[quad].at[i] = fma(key[quad].at[i], delta, state[quad].at[i] * decay);
                    result = fma(state[quad].at[i], query[quad].at[i], result);
                }
            }
            result = team_sum(result) * (1.0f / sqrt((float)HEAD_SIZE));
            if (part == 0) a.output[row * VALUE_WIDTH + head * HEAD_SIZE + column] = result;
        }
    }
    UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
        Floats four = state[quad];
        ((DEVICE uint4*)(stretch.to + own))[8 * quad + part] =
            quad_of(bits_of(four.at[0]), bits_of(four.at[1]), bits_of(four.at[2]), bits_of(four.at[3]));
    }
}
