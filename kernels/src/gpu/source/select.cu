// Chooses the TOP_BLOCKS whole blocks that a token sees. A block of threads takes one token.

#define PER_PAGE (PAGE / SELECTED_BLOCK)
#define INDEX_BITS 28

// No two are equal: of equal scores, the earlier block's is larger. A score is never negative.
INLINE u64 rank_of(DEVICE const float* scores, u32 block) {
    return (u64)bits_of(scores[block]) << INDEX_BITS | (~block & ((1u << INDEX_BITS) - 1));
}

KERNEL {
    SHARED_ARRAY(float, queries, HEADS * HEAD_SIZE);
    SHARED_ARRAY(float, partials, WARPS);
    await_inputs();
    admit_next();
    Token token = token_at(a, BLOCK_ID.x);
    u32 member = THREAD_ID, whole = (token.position + 1) / SELECTED_BLOCK;
    DEVICE float* scores = a.parts + BLOCK_ID.x * a.selection_stride * PER_PAGE;
    u64 least = 0;
    if (whole > TOP_BLOCKS) {
        for (u32 i = member; i < HEADS * HEAD_SIZE; i += THREADS) {
            queries[i] = rotated(open_query(a, token.row, i / HEAD_SIZE, 0, 1), i % HEAD_SIZE);
        }
        block_barrier();
        for (u32 block = member; block < whole; block += THREADS) {
            DEVICE const uint4* key = (DEVICE const uint4*)paged_head(a, token, 0, block * SELECTED_BLOCK);
            float products[HEADS], score = 0.0f;
            UNROLL for (u32 head = 0; head < HEADS; head++) products[head] = 0.0f;
            for (u32 i = 0; i < HEAD_SIZE; i += 4) {
                Floats four = floats_of(key[(block % PER_PAGE * HEAD_SIZE + i) / 4]);
                UNROLL for (u32 at = 0; at < 4 * HEADS; at++) {
                    products[at / 4] = fma(queries[at / 4 * HEAD_SIZE + i + at % 4], four.at[at % 4], products[at / 4]);
                }
            }
            UNROLL for (u32 head = 0; head < HEADS; head++) score += fmax(products[head], 0.0f);
            scores[block] = score;
        }
        // The least rank that is chosen, a bit at a time. Each thread counts the scores that it wrote.
        for (u64 bit = (u64)1 << (30 + INDEX_BITS); bit > 0; bit /= 2) {
            float count = 0.0f;
            for (u32 block = member; block < whole; block += THREADS) count += rank_of(scores, block) >= (least | bit);
            count = block_sum(count, partials, member);
            if (count >= (float)TOP_BLOCKS) least |= bit;
            if (count == (float)TOP_BLOCKS) break;
        }
    }
    for (u32 page = member; page < a.selection_stride; page += THREADS) {
        u32 chosen = 0;
        for (u32 i = 0; i < PER_PAGE; i++) {
            u32 block = page * PER_PAGE + i;
            bool is_seen = block < whole ? least == 0 || rank_of(scores, block) >= least : block * SELECTED_BLOCK <= token.position;
            chosen |= (u32)is_seen << i;
        }
        a.selection[token.row * a.selection_stride + page] = (float)chosen;
    }
}
