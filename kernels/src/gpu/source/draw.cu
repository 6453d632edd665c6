// Draws the token that draw.rs would from each row of logits. A block takes one row.

#define FULL_WEIGHT 2147483648.0f
// Loads that a thread has in flight.
#define AT_ONCE 8
#define LARGEST_FLOAT 3.40282347e38f

#define DRAW_WORDS 6
struct Draw {
    float temperature;
    u32 top_k;
    float top_p, min_p;
    u64 random;
};

struct Arguments {
    DEVICE const float* logits;
    // A `Draw` for each row, in the host's memory.
    DEVICE const volatile u32* draws;
    // For each row, an index and its logit's bits. If a logit is not finite, it is that one.
    DEVICE uint2* drawn;
    u64 length;
};

struct Row {
    DEVICE const float* logits;
    u32 length;
    float best, temperature;
};

// Orders logits, and of equal ones puts the earlier above. Adding 0 makes the two zeros equal.
INLINE u32 key_of(float logit) { return fabs(logit) <= LARGEST_FLOAT ? sort_key(logit + 0.0f) : ~0u; }
INLINE u64 rank_of(float logit, u32 index) { return (u64)key_of(logit) << 32 | ~index; }

INLINE u32 weight_of(Row row, float logit) {
    float scaled = portable_exp((logit - row.best) / row.temperature) * FULL_WEIGHT + 0.5f;
    return (u32)(scaled < FULL_WEIGHT ? scaled : FULL_WEIGHT);
}

#define SUM 0
#define LARGEST 1
INLINE u64 joined(u32 how, u64 a, u64 b) { return how == SUM ? a + b : a > b ? a : b; }

INLINE u64 over_warp(u32 how, u64 value) {
    UNROLL for (u32 mask = 16; mask > 0; mask /= 2) {
        value = joined(how, value, (u64)shuffle_xor((u32)(value >> 32), mask) << 32 | shuffle_xor((u32)value, mask));
    }
    return value;
}

// Leaves each warp's own result in `parts`.
INLINE u64 over_block(u32 how, u64 value, SHARED u64* parts, u32 member) {
    value = over_warp(how, value);
    block_barrier();
    if (member % 32 == 0) parts[member / 32] = value;
    block_barrier();
    return over_warp(how, member % 32 < WARPS ? parts[member % 32] : 0);
}

// Of a thread's logits that rank above a bar.
struct Tally {
    u64 weight, count, lowest;
};

// Of the logits from `start` on, warp w takes the w-th `share`.
INLINE Tally tally(Row row, u32 start, u32 share, u64 bar, bool weighs, u32 member) {
    Tally own = {0, 0, ~(u64)0};
    u32 first = start + member / 32 * share, end = smaller(first + share, row.length);
    ROLLED for (u32 index = first + member % 32; index < end; index += 32 * AT_ONCE) {
        float logits[AT_ONCE];
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) logits[i] = row.logits[smaller(index + 32 * i, end - 1)];
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            u64 rank = rank_of(logits[i], index + 32 * i);
            if (index + 32 * i >= end || rank <= bar) continue;
            if (weighs) own.weight += weight_of(row, logits[i]);
            own.count++;
            own.lowest = rank < own.lowest ? rank : own.lowest;
        }
    }
    return own;
}

// The highest rank among a thread's logits. It is all that a greedy draw needs, so it has more loads in flight.
#define SEARCHED 32
INLINE u64 highest_rank(Row row, u32 member) {
    u32 best = 0, place = ~0u, index = member;
    ROLLED for (; index + (SEARCHED - 1) * THREADS < row.length; index += SEARCHED * THREADS) {
        float logits[SEARCHED];
        UNROLL for (u32 i = 0; i < SEARCHED; i++) logits[i] = (row.logits + index)[i * THREADS];
        UNROLL for (u32 i = 0; i < SEARCHED; i++) {
            if (key_of(logits[i]) > best) best = key_of(logits[i]), place = index + i * THREADS;
        }
    }
    UNROLL_BY_FOUR for (; index < row.length; index += THREADS) {
        if (key_of(row.logits[index]) > best) best = key_of(row.logits[index]), place = index;
    }
    return (u64)best << 32 | ~place;
}

KERNEL {
    SHARED_ARRAY(u64, parts, WARPS);
    SHARED_ARRAY(u64, highest, THREADS);
    SHARED_ARRAY(u32, given, DRAW_WORDS);
    admit_next();
    u32 member = THREAD_ID;
    // Each read crosses the bus, so there is only one.
    if (member < DRAW_WORDS) given[member] = a.draws[BLOCK_ID.x * DRAW_WORDS + member];
    block_barrier();
    Draw draw = {float_of(given[0]), given[1], float_of(given[2]), float_of(given[3]), (u64)given[5] << 32 | given[4]};
    await_inputs();
    Row row = {a.logits + BLOCK_ID.x * a.length, (u32)a.length, 0.0f, draw.temperature};
    u32 whole = CEIL_DIV(row.length, WARPS);

    u64 own_highest = highest_rank(row, member);
    u64 top = over_block(LARGEST, own_highest, parts, member), bar = 0;
    u32 index = ~(u32)top;
    row.best = row.logits[index];
    bool is_drawn = draw.temperature == 0.0f || top >> 32 == ~0u;

    if (!is_drawn && draw.top_k > 0 && draw.top_k < row.length) {
        // At least `top_k` logits are above the next highest of the threads', and seldom many more.
        highest[member] = own_highest;
        block_barrier();
        u32 above = 0;
        for (u32 other = 0; other < THREADS; other++) above += highest[other] > own_highest ? 1 : 0;
        bar = over_block(LARGEST, above == draw.top_k ? own_highest : 0, parts, member);
        while (true) {
            Tally own = tally(row, 0, whole, bar, false, member);
            u64 count = over_block(SUM, own.count, parts, member);
            if (count > draw.top_k) bar = ~over_block(LARGEST, ~own.lowest, parts, member);
            if (count <= draw.top_k + 1) break;
        }
    }

    u64 total = is_drawn ? 0 : over_block(SUM, tally(row, 0, whole, bar, true, member).weight, parts, member);
    u64 nucleus = (total >> 12) * (u64)(draw.top_p * 16777216.0f) >> 12;
    while (total > 0) {
        u64 target = (total >> 32) * (draw.random >> 32) + ((u32)total * (draw.random >> 32) >> 32);
        index = 0;
        for (u32 share = whole;; share = CEIL_DIV(share, WARPS)) {
            if (share != whole) over_block(SUM, tally(row, index, share, bar, true, member).weight, parts, member);
            for (u32 warp = 0; warp < WARPS && target >= parts[warp]; warp++) target -= parts[warp], index += share;
            if (share == 1) break;
        }
        bool is_likely = weight_of(row, row.logits[index]) >= (u32)(draw.min_p * FULL_WEIGHT);
        if (is_likely && draw.top_p == 1.0f) break;
        bar = rank_of(row.logits[index], index);
        total = over_block(SUM, tally(row, 0, whole, bar, true, member).weight, parts, member);
        if (is_likely && total < nucleus) break;
        draw.random = (draw.random ^ draw.random >> 32) * 0xd1342543de82ef95ul + 1;
    }
    if (member == 0) a.drawn[BLOCK_ID.x] = pair_of(index, bits_of(row.logits[index]));
}
