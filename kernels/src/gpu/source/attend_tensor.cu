// CUDA only. A block takes one head of 16 tokens for each warp, which are of one sequence.

#define BLOCK_TOKENS (16 * WARPS)

KERNEL {
    SHARED_ARRAY(uint4, spans, 2 * 1024);
    await_inputs();
    admit_next();
    // The latest tokens have the most work, so they start first.
    Token first = token_at(a, 0);
    u32 member = THREAD_ID, lane = member % 32, tokens = (u32)a.count, base = first.position;
    u32 block_token = (CEIL_DIV(tokens, BLOCK_TOKENS) - 1 - BLOCK_ID.y) * BLOCK_TOKENS, kv_head = BLOCK_ID.x / GROUP;
    u32 warp_token = block_token + member / 32 * 16, last = base + smaller(block_token + BLOCK_TOKENS, tokens) - 1;
    u32 begin = earliest(base + block_token) / SPAN * SPAN;
    fetch_span(spans + begin / SPAN % 2 * 1024, paged_head(a, first, kv_head, begin), begin, last, member);
    close_copies();
    // Each span's page is looked up a step before its copy starts.
    DEVICE u8* next_rows = paged_head(a, first, kv_head, smaller(begin + SPAN, last));

    Softmax rows;
    UNROLL for (u32 t = 0; t < 2; t++) {
        u32 row = first.row + smaller(warp_token + 8 * t + lane / 4, tokens - 1);
        Head head = open_query(a, row, BLOCK_ID.x, lane % 4, 4);
        UNROLL for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
            u32 i = 8 * chunk + lane % 4 * 2;
            rows.queries[chunk][t] = narrow_pair(rotated(head, i), rotated(head, i + 1));
        }
    }
    clear(rows);

    ROLLED for (u32 start = begin; start <= last; start += SPAN) {
        SHARED const uint4* span = spans + start / SPAN % 2 * 1024;
        block_barrier();
        SHARED uint4* other = spans + (start / SPAN + 1) % 2 * 1024;
        if (start + SPAN <= last) fetch_span(other, next_rows, start + SPAN, last, member);
        next_rows = paged_head(a, first, kv_head, smaller(start + 2 * SPAN, last));
        close_copies();
        await_copies_but_last();
        block_barrier();
        if (start > base + warp_token + 15) continue;

        score_span(rows, span, lane);
        if (start + SPAN - 1 > base + warp_token || start < earliest(base + warp_token + 15) || SELECTED_BLOCK > 0) {
            UNROLL for (u32 i = 0; i < SPAN / 2; i++) {
                u32 token = smaller(warp_token + i / 2 % 2 * 8 + lane / 4, tokens - 1);
                u32 position = start + position_of(i, lane);
                if (!sees(a, first.row + token, base + token, position)) rows.scores[i / 4][i % 4] = LOWEST;
            }
        }
        add_span(rows, span, lane);
    }

    UNROLL for (u32 t = 0; t < 2; t++) {
        float total = total_of(rows, t);
        if (SINKS) total += quick_exp2(a.sinks[BLOCK_ID.x] * LOG2_E - rows.largest[t]);
        u64 token = warp_token + 8 * t + lane / 4;
        float inverse = 1.0f / total;
        DEVICE uint2* out = (DEVICE uint2*)(a.output + token * OUTPUT_WIDTH + BLOCK_ID.x * HEAD_SIZE) + lane % 4;
        UNROLL for (u32 n = 0; n < CHUNKS; n++) {
            uint2 pair = pair_of(bits_of(rows.sums[n][2 * t] * inverse), bits_of(rows.sums[n][2 * t + 1] * inverse));
            if (token < tokens) out[4 * n] = pair;
        }
    }
}
