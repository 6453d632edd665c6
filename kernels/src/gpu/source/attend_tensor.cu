// CUDA only. A block takes one head of 16 tokens for each warp, and streams SPAN positions at a time through the
// tensor cores with a running softmax. The tokens are of one sequence, the cache holds halves, and HEAD_SIZE
// is 64, 128 or 256.

#define SPAN (4096 / HEAD_SIZE)
#define CHUNKS (HEAD_SIZE / 8)
#define BLOCK_TOKENS (16 * WARPS)

// Chunks of eight halves are permuted, so that those of eight positions are in different banks.
INLINE u32 chunk_at(u32 line, u32 chunk) { return line * CHUNKS + (chunk ^ (line & 7)); }

// Starts copying a span's keys, and after them its values. Positions past the last repeat it.
INLINE void fetch_span(SHARED uint4* to, DEVICE u8* rows, u32 start, u32 last, u32 member) {
    UNROLL for (u32 i = 0; i < 512; i += THREADS) {
        u32 line = (i + member) / CHUNKS, chunk = member % CHUNKS;
        u32 position = smaller(start + line, last);
        copy_async(to + chunk_at(line, chunk), key_row(rows, position).elements + 16 * chunk);
        copy_async(to + 512 + chunk_at(line, chunk), value_row(rows, position).elements + 16 * chunk);
    }
}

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

    // A lane has two tokens, eight apart, and two of every eight columns.
    u32 queries[HEAD_SIZE / 8][2];
    UNROLL for (u32 t = 0; t < 2; t++) {
        u32 row = first.row + smaller(warp_token + 8 * t + lane / 4, tokens - 1);
        Head head = open_query(a, row, BLOCK_ID.x, lane % 4, 4);
        UNROLL for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
            u32 i = 8 * chunk + lane % 4 * 2;
            queries[chunk][t] = narrow_pair(rotated(head, i), rotated(head, i + 1));
        }
    }
    float sums[CHUNKS][4], largest[2] = {LOWEST, LOWEST}, totals[2] = {0.0f, 0.0f};
    UNROLL for (u32 i = 0; i < CHUNKS * 4; i++) sums[i / 4][i % 4] = 0.0f;

    ROLLED for (u32 start = begin; start <= last; start += SPAN) {
        SHARED const uint4* span = spans + start / SPAN % 2 * 1024;
        block_barrier();
        SHARED uint4* other = spans + (start / SPAN + 1) % 2 * 1024;
        if (start + SPAN <= last) fetch_span(other, next_rows, start + SPAN, last, member);
        next_rows = paged_head(a, first, kv_head, smaller(start + 2 * SPAN, last));
        await_earlier_copies();
        block_barrier();
        if (start > base + warp_token + 15) continue;

        float scores[SPAN / 8][4];
        UNROLL for (u32 n = 0; n < SPAN / 8; n++) {
            UNROLL for (u32 i = 0; i < 4; i++) scores[n][i] = 0.0f;
            UNROLL for (u32 k = 0; k < CHUNKS; k += 4) {
                uint4 keys = load_matrices(span + chunk_at(8 * n + lane % 8, k + lane / 8));
                uint4 early = quad_of(queries[k][0], queries[k][1], queries[k + 1][0], queries[k + 1][1]);
                uint4 late = quad_of(queries[k + 2][0], queries[k + 2][1], queries[k + 3][0], queries[k + 3][1]);
                multiply_matrices(scores[n], early, keys.x, keys.y);
                multiply_matrices(scores[n], late, keys.z, keys.w);
            }
        }
        UNROLL for (u32 i = 0; i < SPAN / 2; i++) scores[i / 4][i % 4] *= ATTENTION_SCALE * 1.44269504f;
        // What a token sums before it has seen any position is wiped out when it does.
        if (start + SPAN - 1 > base + warp_token || start < earliest(base + warp_token + 15) || SELECTED_BLOCK > 0) {
            UNROLL for (u32 i = 0; i < SPAN / 2; i++) {
                u32 position = start + i / 4 * 8 + lane % 4 * 2 + i % 2, token = warp_token + i / 2 % 2 * 8 + lane / 4;
                token = smaller(token, tokens - 1);
                if (!sees(a, first.row + token, base + token, position)) scores[i / 4][i % 4] = LOWEST;
            }
        }
        u32 weights[SPAN / 8][2];
        UNROLL for (u32 t = 0; t < 2; t++) {
            float next = largest[t];
            UNROLL for (u32 n = 0; n < SPAN / 8; n++) next = fmax(next, fmax(scores[n][2 * t], scores[n][2 * t + 1]));
            UNROLL for (u32 mask = 1; mask < 4; mask *= 2) next = fmax(next, exchange(next, mask));
            float kept = quick_exp2(largest[t] - next);
            largest[t] = next, totals[t] *= kept;
            UNROLL for (u32 n = 0; n < CHUNKS; n++) sums[n][2 * t] *= kept, sums[n][2 * t + 1] *= kept;
            UNROLL for (u32 n = 0; n < SPAN / 8; n++) {
                float even = quick_exp2(scores[n][2 * t] - next), odd = quick_exp2(scores[n][2 * t + 1] - next);
                totals[t] += even + odd, weights[n][t] = narrow_pair(even, odd);
            }
        }
        UNROLL for (u32 k = 0; k < SPAN / 8; k += 2) {
            uint4 left = quad_of(weights[k][0], weights[k][1], weights[k + 1][0], weights[k + 1][1]);
            UNROLL for (u32 n = 0; n < CHUNKS; n += 2) {
                uint4 values = load_matrices_transposed(span + 512 + chunk_at(8 * k + lane % 16, n + lane / 16));
                multiply_matrices(sums[n], left, values.x, values.y);
                multiply_matrices(sums[n + 1], left, values.z, values.w);
            }
        }
    }

    UNROLL for (u32 t = 0; t < 2; t++) {
        UNROLL for (u32 mask = 1; mask < 4; mask *= 2) totals[t] += exchange(totals[t], mask);
        if (SINKS) totals[t] += quick_exp2(a.sinks[BLOCK_ID.x] * 1.44269504f - largest[t]);
        u64 token = warp_token + 8 * t + lane / 4;
        float inverse = 1.0f / totals[t];
        DEVICE uint2* out = (DEVICE uint2*)(a.output + token * OUTPUT_WIDTH + BLOCK_ID.x * HEAD_SIZE) + lane % 4;
        UNROLL for (u32 n = 0; n < CHUNKS; n++) {
            uint2 pair = pair_of(bits_of(sums[n][2 * t] * inverse), bits_of(sums[n][2 * t + 1] * inverse));
            if (token < tokens) out[4 * n] = pair;
        }
    }
}
