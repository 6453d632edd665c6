// Attention as it is defined. A block takes one head of one token, and each thread one dimension of the result.

INLINE float score(SHARED const float* query, Row key) {
    float sum = 0.0f;
    for (u32 i = 0; i < HEAD_SIZE; i++) sum = fma(query[i], cached(key, i), sum);
    return sum * ATTENTION_SCALE;
}

KERNEL {
    SHARED_ARRAY(float, query, HEAD_SIZE);
    await_inputs();
    admit_next();
    Token token = token_at(a, BLOCK_ID.x);
    u32 i = THREAD_ID, last = token.position, kv_head = BLOCK_ID.y / GROUP;
    Head head = open_query(a, token.row, BLOCK_ID.y, i % 32, 32);
    if (i < HEAD_SIZE) query[i] = rotated(head, i);
    block_barrier();
    if (i >= VALUE_SIZE) return;
    float largest = LOWEST, total = 0.0f, sum = 0.0f;
    for (u32 position = earliest(last); position <= last; position++) {
        if (!sees(a, token.row, last, position)) continue;
        largest = fmax(largest, score(query, key_row(paged_head(a, token, kv_head, position), position)));
    }
    for (u32 position = earliest(last); position <= last; position++) {
        if (!sees(a, token.row, last, position)) continue;
        DEVICE u8* rows = paged_head(a, token, kv_head, position);
        float weight = exp(score(query, key_row(rows, position)) - largest);
        total += weight;
        sum = fma(weight, cached(value_row(rows, position), i), sum);
    }
    if (SINKS) total += exp(a.sinks[BLOCK_ID.y] - largest);
    a.output[(u64)BLOCK_ID.x * OUTPUT_WIDTH + BLOCK_ID.y * VALUE_SIZE + i] = sum / total;
}
