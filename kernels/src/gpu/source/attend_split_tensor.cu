// CUDA only. What attend_split.cu does, on the tensor cores: the rows of their left matrix are up to 16 heads that
// share their keys. The cache holds halves, and HEAD_SIZE is 64, 128 or 256. For the scores the warps divide the
// positions, and for the weighted values the dimensions, so no sum is spread over warps.

#define RUN_WARPS (HEAD_SIZE / 16)
#define WARP_POSITIONS (RUN / RUN_WARPS)
#define HEAD_LANES (HEAD_SIZE / 8)
// Further warps store the new key and value, if there are any.
#define STORE_WARP (WARPS > RUN_WARPS ? RUN_WARPS : 0)
// Rows of shared memory are padded, which puts the neighbours that are read together in different banks.
#define QUERY_QUADS (HEAD_SIZE / 8 + 4)
#define WEIGHT_QUADS (RUN / 8 + 1)
#define ONES 0x3c003c00u

// A lane's share of a run. Positions outside the window read its nearest one's rows, and weigh nothing.
struct Cached {
    // Of every eighth of the warp's positions, eight of every 32 dimensions. The queries are read in the same order.
    uint4 keys[WARP_POSITIONS / 8][HEAD_SIZE / 32];
    // Two of the warp's dimensions, for two of every eight positions.
    u32 values[RUN / 8][2];
};

// `pages` are those of the run, then that of the warp's positions.
INLINE void read_run(Cached& cached, Token token, u8* const* pages, u32 start, u32 member) {
    u32 lane = member % 32, warp = member / 32;
    UNROLL for (u32 n = 0; n < WARP_POSITIONS / 8; n++) {
        Row key = key_row(pages[RUN / PAGE], nearest(token, start + warp * WARP_POSITIONS + 8 * n + lane / 4));
        UNROLL for (u32 k = 0; k < HEAD_SIZE / 32; k++) {
            cached.keys[n][k] = fresh_quad((const uint4*)key.elements + 4 * k + lane % 4);
        }
    }
    UNROLL for (u32 i = 0; i < RUN / 4; i++) {
        Row value = value_row(pages[4 * i / PAGE], nearest(token, start + i / 2 * 8 + lane % 4 * 2 + i % 2));
        cached.values[i / 2][i % 2] = __ldcg((const u32*)value.elements + 8 * warp + lane / 4);
    }
}

KERNEL {
    SHARED_ARRAY(uint4, queries, 16 * QUERY_QUADS);
    SHARED_ARRAY(uint4, weights, 16 * WEIGHT_QUADS);
    SHARED_ARRAY(float, peaks, 16 * RUN_WARPS);
    u32 member = THREAD_ID, lane = member % 32, warp = member / 32;
    u32 first_head = BLOCK_ID.x * BLOCK_HEADS, kv_head = first_head / GROUP;
    admit_next();
    if (!STORE) await_inputs();
    // The token, and the cache before it, were final when the kernel before admitted this one.
    Token token = token_at(a, BLOCK_ID.z);
    u32 last = token.position, start = (earliest(last) / RUN + BLOCK_ID.y) * RUN;
    if (has_long_runs(last)) return await_inputs();
    if (start > last) return;
    u8* pages[RUN / PAGE + 1];
    UNROLL for (u32 page = 0; page <= RUN / PAGE; page++) {
        u32 first = page < RUN / PAGE ? page * PAGE : warp * WARP_POSITIONS;
        pages[page] = paged_head(a, token, kv_head, nearest(token, start + first));
    }
    bool stores = STORE && last - start < RUN, multiplies = warp < RUN_WARPS;
    Cached cached;
    if (multiplies && !stores) read_run(cached, token, pages, start, member);
    if (stores && warp == 0) {
        UNROLL for (u32 page = 0; page < RUN / PAGE; page++) prefetch(pages[page], HEAD_BYTES, lane);
        if (QUERY_NORM > 0) prefetch((Bytes)a.query_norm, 4 * QUERY_NORM, lane);
        if (KEY_NORM > 0) prefetch((Bytes)a.key_norm, 4 * KEY_NORM, lane);
    }
    // Registers hold too little of a long context to keep memory busy, so the first blocks ask for that of later ones.
    if (MANY_RUNS && first_head % GROUP == 0 && warp < 2 * RUN / PAGE && (warp < RUN / PAGE || BLOCK_ID.y < AHEAD / 2)) {
        u32 later = start + AHEAD * RUN / (1 + warp / (RUN / PAGE)) + warp % (RUN / PAGE) * PAGE;
        if (later < last) prefetch(paged_head(a, token, kv_head, later), HEAD_BYTES, lane);
    }
    if (STORE) await_inputs();

    if (multiplies) {
        u32 row = member / HEAD_LANES, quad = member % HEAD_LANES;
        queries[row * QUERY_QUADS + quad] = query_halves(a, token, first_head + smaller(row, BLOCK_HEADS - 1), quad);
    }
    if (stores && warp == STORE_WARP) store_key(a, token, kv_head, pages[RUN / PAGE - 1], lane);
    if (stores && warp == STORE_WARP + 1) store_value(a, token, kv_head, pages[RUN / PAGE - 1], lane);
    block_barrier();
    if (!multiplies) return;
    if (stores) read_run(cached, token, pages, start, member);

    // A lane has two heads, eight apart, and two of every eight positions.
    float scores[WARP_POSITIONS / 8][4], largest[2] = {LOWEST, LOWEST};
    UNROLL for (u32 n = 0; n < WARP_POSITIONS / 8; n++) {
        UNROLL for (u32 i = 0; i < 4; i++) scores[n][i] = 0.0f;
        UNROLL for (u32 k = 0; k < HEAD_SIZE / 32; k++) {
            const uint4* own = queries + lane / 4 * QUERY_QUADS + 4 * k + lane % 4;
            uint4 low = own[0], high = own[8 * QUERY_QUADS], keys = cached.keys[n][k];
            multiply_matrices(scores[n], quad_of(low.x, high.x, low.y, high.y), keys.x, keys.y);
            multiply_matrices(scores[n], quad_of(low.z, high.z, low.w, high.w), keys.z, keys.w);
        }
        UNROLL for (u32 i = 0; i < 4; i++) {
            u32 position = start + warp * WARP_POSITIONS + 8 * n + lane % 4 * 2 + i % 2;
            scores[n][i] = sees(a, token.row, last, position) ? scores[n][i] * ATTENTION_SCALE : LOWEST;
            largest[i / 2] = fmax(largest[i / 2], scores[n][i]);
        }
    }
    UNROLL for (u32 h = 0; h < 2; h++) {
        UNROLL for (u32 mask = 1; mask < 4; mask *= 2) largest[h] = fmax(largest[h], exchange(largest[h], mask));
        if (lane % 4 == 0) peaks[16 * warp + 8 * h + lane / 4] = largest[h];
    }
    team_barrier(32 * RUN_WARPS);
    UNROLL for (u32 h = 0; h < 2; h++) {
        UNROLL for (u32 w = 0; w < RUN_WARPS; w++) largest[h] = fmax(largest[h], peaks[16 * w + 8 * h + lane / 4]);
        u32* row = (u32*)(weights + (8 * h + lane / 4) * WEIGHT_QUADS + warp * WARP_POSITIONS / 8);
        UNROLL for (u32 n = 0; n < WARP_POSITIONS / 8; n++) {
            float pair[2];
            UNROLL for (u32 i = 0; i < 2; i++) {
                float score = scores[n][2 * h + i];
                pair[i] = score == LOWEST ? 0.0f : quick_exp2((score - largest[h]) * 1.44269504f);
            }
            row[4 * n + lane % 4] = narrow_pair(pair[0], pair[1]);
        }
    }
    team_barrier(32 * RUN_WARPS);

    // The even dimensions, the odd ones, and the sums of the weights.
    float even[4] = {0.0f, 0.0f, 0.0f, 0.0f}, odd[4] = {0.0f, 0.0f, 0.0f, 0.0f}, totals[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    UNROLL for (u32 k = 0; k < RUN / 8; k += 2) {
        uint4 left = load_matrices(weights + lane % 16 * WEIGHT_QUADS + k + lane / 16);
        const u32 *early = cached.values[k], *late = cached.values[k + 1];
        multiply_matrices(even, left, pick_bytes(early[0], early[1], 0x5410u), pick_bytes(late[0], late[1], 0x5410u));
        multiply_matrices(odd, left, pick_bytes(early[0], early[1], 0x7632u), pick_bytes(late[0], late[1], 0x7632u));
        multiply_matrices(totals, left, ONES, ONES);
    }
    UNROLL for (u32 h = 0; h < 2; h++) {
        u32 head = 8 * h + lane / 4;
        if (head >= BLOCK_HEADS) continue;
        uint2* out = (uint2*)(parts_of(a, BLOCK_ID.z, first_head + head) + BLOCK_ID.y * PART);
        UNROLL for (u32 i = 0; i < 2; i++) {
            out[8 * warp + lane % 4 * 2 + i] = pair_of(bits_of(even[2 * h + i]), bits_of(odd[2 * h + i]));
        }
        if (warp == 0 && lane % 4 == 0) out[VALUE_SIZE / 2] = pair_of(bits_of(largest[h]), bits_of(totals[2 * h]));
    }
}
