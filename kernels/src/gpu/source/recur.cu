// The delta rule. Eight lanes take COLUMNS value dimensions of one head through all tokens, with their state in registers.
// A head's state is `[value dimension][key dimension]`.

#define QUADS (HEAD_SIZE / 32)
#define KEY_WIDTH (KEY_HEADS * HEAD_SIZE)
#define VALUE_WIDTH (VALUE_HEADS * HEAD_SIZE)
#define CHANNELS (2 * KEY_WIDTH + VALUE_WIDTH)
#define QKV_WIDTH (CHANNELS + VALUE_WIDTH + 2 * VALUE_HEADS)
// So many betas lie together, and then their alphas.
#define BETAS (GROUPED ? VALUE_HEADS / KEY_HEADS : VALUE_HEADS)
// The inputs of SPAN tokens are in shared memory at once. Each has its query, its key and the block's values.
#define BLOCK_COLUMNS (THREADS / 8 * COLUMNS)
#define TOKEN_QUADS (HEAD_SIZE / 2 + BLOCK_COLUMNS / 4)

// A lane's share of a dot product, in four short chains, as a token waits for the one before it.
INLINE float own_dot(THREAD const Floats* state, THREAD const uint4* inputs) {
    float four[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    UNROLL for (u32 i = 0; i < 4 * QUADS; i++) {
        four[i % 4] = fma(state[i / 4].at[i % 4], floats_of(inputs[i / 4]).at[i % 4], four[i % 4]);
    }
    return (four[0] + four[1]) + (four[2] + four[3]);
}

// A thread's share of a span's inputs. Each lane has the gates of one token.
struct Span {
    uint4 quads[CEIL_DIV(SPAN * TOKEN_QUADS, THREADS)];
    float beta, alpha;
};

INLINE Span read_span(CONSTANT Arguments& a, Stretch stretch, u32 first, u32 head, u32 first_column, u32 member) {
    Span span;
    u32 key_head = GROUPED ? head / BETAS : head % KEY_HEADS;
    UNROLL for (u32 i = 0; i < SPAN * TOKEN_QUADS; i += THREADS) {
        u64 row = stretch.row + smaller(first + (i + member) / TOKEN_QUADS, stretch.tokens - 1);
        u32 at = (i + member) % TOKEN_QUADS * 4;
        u32 column = at < 2 * HEAD_SIZE ? at / HEAD_SIZE * KEY_WIDTH + key_head * HEAD_SIZE + at % HEAD_SIZE
                                        : 2 * KEY_WIDTH + head * HEAD_SIZE + first_column + at - 2 * HEAD_SIZE;
        span.quads[i / THREADS] = *(DEVICE const uint4*)(a.input + row * CHANNELS + column);
    }
    u64 row = stretch.row + smaller(first + member % 32, stretch.tokens - 1);
    DEVICE const float* gates = a.qkv + row * QKV_WIDTH + CHANNELS + VALUE_WIDTH + head / BETAS * BETAS + head;
    span.beta = gates[0], span.alpha = gates[BETAS];
    return span;
}

KERNEL {
    SHARED_ARRAY(uint4, staged, SPAN * TOKEN_QUADS);
    // Each token's decay and beta, and each lane's share of its result. Shuffles would hold up the next token.
    SHARED_ARRAY(uint2, gates, SPAN);
    SHARED_ARRAY(uint4, shares, SPAN * BLOCK_COLUMNS * 2);
    admit_next();
    Stretch stretch = stretch_at(a, BLOCK_ID.x);
    u32 part = THREAD_ID % 8, head = BLOCK_ID.y, first_column = BLOCK_ID.z * BLOCK_COLUMNS;
    u32 own_column = THREAD_ID / 8 * COLUMNS;
    u64 own = a.place + (head * HEAD_SIZE + first_column + own_column) * HEAD_SIZE;
    if (stretch.from != nullptr && part < QUADS) prefetch_line((Bytes)(stretch.from + own + 32 * part));
    float rate = a.weights[head], alpha_bias = a.alpha_bias[head];
    await_inputs();
    Floats state[COLUMNS * QUADS];
    UNROLL for (u32 at = 0; at < COLUMNS * QUADS; at++) {
        uint4 quad = quad_of(0, 0, 0, 0);
        if (stretch.from != nullptr) quad = ((DEVICE const uint4*)(stretch.from + own))[8 * at + part];
        state[at] = floats_of(quad);
    }
    Span span = read_span(a, stretch, 0, head, first_column, THREAD_ID);
    for (u32 first = 0; first < stretch.tokens; first += SPAN) {
        u32 count = SPAN > 1 ? smaller(SPAN, stretch.tokens - first) : 1;
        if (THREAD_ID < SPAN) {
            float alpha = span.alpha + alpha_bias, decay = exp(rate * (fmax(alpha, 0.0f) + log(1.0f + exp(-fabs(alpha)))));
            gates[THREAD_ID] = pair_of(bits_of(decay), bits_of(sigmoid(span.beta)));
        }
        UNROLL for (u32 i = 0; i < SPAN * TOKEN_QUADS; i += THREADS) {
            if (i + THREAD_ID < SPAN * TOKEN_QUADS) staged[i + THREAD_ID] = span.quads[i / THREADS];
        }
        block_barrier();
        if (first + SPAN < stretch.tokens) span = read_span(a, stretch, first + SPAN, head, first_column, THREAD_ID);
        // A token's result and the next one's loads then overlap the chain of states.
        UNROLL_BY_FOUR for (u32 step = 0; step < count; step++) {
            SHARED const uint4* inputs = staged + step * TOKEN_QUADS;
            uint4 key[QUADS], query[QUADS];
            UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
                key[quad] = inputs[HEAD_SIZE / 4 + 8 * quad + part];
                query[quad] = inputs[8 * quad + part];
            }
            uint2 both = gates[step];
            float decay = float_of(both.x), sums[COLUMNS];
            UNROLL for (u32 c = 0; c < COLUMNS; c++) sums[c] = own_dot(state + c * QUADS, key);
            UNROLL for (u32 mask = 4; mask > 0; mask /= 2) {
                UNROLL for (u32 c = 0; c < COLUMNS; c++) sums[c] += exchange(sums[c], mask);
            }
            UNROLL for (u32 c = 0; c < COLUMNS; c++) {
                THREAD Floats* column = state + c * QUADS;
                float value = ((SHARED const float*)(inputs + HEAD_SIZE / 2))[own_column + c];
                float delta = fma(sums[c], -decay, value) * float_of(both.y);
                UNROLL for (u32 i = 0; i < 4 * QUADS; i++) {
                    column[i / 4].at[i % 4] = fma(floats_of(key[i / 4]).at[i % 4], delta, column[i / 4].at[i % 4] * decay);
                }
                ((SHARED float*)shares)[(step * BLOCK_COLUMNS + own_column + c) * 8 + part] = own_dot(column, query);
            }
        }
        block_barrier();
        for (u32 index = THREAD_ID; index < count * BLOCK_COLUMNS; index += THREADS) {
            Floats low = floats_of(shares[2 * index]), high = floats_of(shares[2 * index + 1]);
            UNROLL for (u32 i = 0; i < 4; i++) low.at[i] += high.at[i];
            float sum = (low.at[0] + low.at[2]) + (low.at[1] + low.at[3]);
            u64 row = stretch.row + first + index / BLOCK_COLUMNS;
            u32 column = head * HEAD_SIZE + first_column + index % BLOCK_COLUMNS;
            a.output[row * VALUE_WIDTH + column] = sum * (1.0f / sqrt((float)HEAD_SIZE));
        }
    }
    UNROLL for (u32 at = 0; at < COLUMNS * QUADS; at++) {
        Floats four = state[at];
        ((DEVICE uint4*)(stretch.to + own))[8 * at + part] =
            quad_of(bits_of(four.at[0]), bits_of(four.at[1]), bits_of(four.at[2]), bits_of(four.at[3]));
    }
}
