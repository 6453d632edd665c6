// CUDA only. What attend_split_tensor.cu does, for a long context. That kernel is quick to its first result; this one has
// far fewer instructions, and keeps more bytes in flight. Two warps fetch and store, and the first multiplies.

#define RUN_PAGES (LONG_RUN / PAGE)
// Padded, which puts the rows that are read together in different banks.
#define QUERY_QUADS (CHUNKS + 1)

// Lane p has the run's page p.
INLINE void fetch(uint4* spans, u8* own_page, u32 start, u32 end) {
    u8* page = (u8*)__shfl_sync(~0u, (u64)own_page, start / PAGE % RUN_PAGES);
    if (start <= end) fetch_span(spans + start / SPAN % 2 * 1024, page, start, end, THREAD_ID);
    close_copies();
}

KERNEL {
    SHARED_ARRAY(uint4, spans, 2 * 1024);
    SHARED_ARRAY(uint4, queries, BLOCK_HEADS * QUERY_QUADS);
    u32 lane = THREAD_ID % 32, warp = THREAD_ID / 32;
    u32 first_head = BLOCK_ID.x * BLOCK_HEADS, kv_head = first_head / GROUP;
    admit_next();
    if (!STORE) await_inputs();
    // The token, and the cache before it, were final when the kernel before admitted this one.
    Token token = token_at(a, BLOCK_ID.z);
    u32 last = token.position, run = (earliest(last) / LONG_RUN + BLOCK_ID.y) * LONG_RUN;
    if (!has_long_runs(last)) return await_inputs();
    if (run > last) return;
    u32 begin = larger(run, earliest(last) / SPAN * SPAN), end = smaller(run + LONG_RUN - 1, last);
    u8* own_page = paged_head(a, token, kv_head, nearest(token, run + lane % RUN_PAGES * PAGE));
    bool starts_early = !STORE || begin + 2 * SPAN <= last;
    if (starts_early) fetch(spans, own_page, begin, end), fetch(spans, own_page, begin + SPAN, end);
    if (warp == 1 && lane < RUN_PAGES && (!starts_early || lane >= 2 * SPAN / PAGE)) prefetch(own_page, HEAD_BYTES, 0);
    if (STORE) await_inputs();

    uint4 halves[CEIL_DIV(BLOCK_HEADS * CHUNKS, THREADS)];
    UNROLL for (u32 i = 0; i < BLOCK_HEADS * CHUNKS; i += THREADS) {
        u32 head = smaller((i + THREAD_ID) / CHUNKS, BLOCK_HEADS - 1);
        halves[i / THREADS] = query_halves(a, token, first_head + head, THREAD_ID % CHUNKS);
    }
    UNROLL for (u32 i = 0; i < BLOCK_HEADS * CHUNKS; i += THREADS) {
        u32 head = (i + THREAD_ID) / CHUNKS;
        if (head < BLOCK_HEADS) queries[head * QUERY_QUADS + THREAD_ID % CHUNKS] = halves[i / THREADS];
    }
    if (STORE && end == last) {
        u8* page = (u8*)__shfl_sync(~0u, (u64)own_page, RUN_PAGES - 1);
        if (warp == 0) store_key(a, token, kv_head, page, lane);
        if (warp == 1) store_value(a, token, kv_head, page, lane);
    }
    block_barrier();
    if (!starts_early) fetch(spans, own_page, begin, end), fetch(spans, own_page, begin + SPAN, end);

    Softmax rows;
    UNROLL for (u32 k = 0; k < CHUNKS; k += 2) {
        uint4 four = load_matrices(queries + smaller(lane % 16, BLOCK_HEADS - 1) * QUERY_QUADS + k + lane / 16);
        rows.queries[k][0] = four.x, rows.queries[k][1] = four.y;
        rows.queries[k + 1][0] = four.z, rows.queries[k + 1][1] = four.w;
    }
    clear(rows);
    ROLLED for (u32 start = begin; start <= end; start += SPAN) {
        const uint4* span = spans + start / SPAN % 2 * 1024;
        await_copies_but_last();
        block_barrier();
        if (warp == 0) {
            score_span(rows, span, lane);
            if (start + SPAN - 1 > last || start < earliest(last) || SELECTED_BLOCK > 0) {
                UNROLL for (u32 i = 0; i < SPAN / 2; i++) {
                    if (!sees(a, token.row, last, start + position_of(i, lane))) rows.scores[i / 4][i % 4] = LOWEST;
                }
            }
            add_span(rows, span, lane);
        }
        block_barrier();
        fetch(spans, own_page, start + 2 * SPAN, end);
    }

    UNROLL for (u32 t = 0; t < 2; t++) {
        u32 head = 8 * t + lane / 4;
        float total = total_of(rows, t);
        if (warp > 0 || head >= BLOCK_HEADS) continue;
        uint2* out = (uint2*)(parts_of(a, BLOCK_ID.z, first_head + head) + BLOCK_ID.y * PART);
        UNROLL for (u32 n = 0; n < CHUNKS; n++) {
            out[4 * n + lane % 4] = pair_of(bits_of(rows.sums[n][2 * t]), bits_of(rows.sums[n][2 * t + 1]));
        }
        if (lane % 4 == 0) out[VALUE_SIZE / 2] = pair_of(bits_of(rows.largest[t] * (1.0f / LOG2_E)), bits_of(total));
    }
}
