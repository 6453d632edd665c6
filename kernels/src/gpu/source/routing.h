// A router's choice for one token, worked out by one warp. TOP_K is at most 32.

#define EXPERTS_PER_LANE CEIL_DIV(EXPERTS, 32)

struct Pick {
    u32 expert;
    float weight;
};

// Entry i belongs to expert `32 * i + lane`.
struct Scores {
    float plain[EXPERTS_PER_LANE];
    // With the selection bias, if there is one.
    float ranking[EXPERTS_PER_LANE];
};

// `logits` is volatile because a kernel may read it before `await_inputs`, when a cache could hold an older layer's.
INLINE Scores score_experts(DEVICE const volatile float* logits, DEVICE const float* bias, u32 lane) {
    Scores scores;
    UNROLL for (u32 i = 0; i < EXPERTS_PER_LANE; i++) {
        u32 expert = 32 * i + lane;
        scores.plain[i] = expert < EXPERTS ? logits[expert] : LOWEST;
        scores.ranking[i] = expert < EXPERTS && bias != nullptr ? bias[expert] : 0.0f;
    }
#if SIGMOID
    UNROLL for (u32 i = 0; i < EXPERTS_PER_LANE; i++) scores.plain[i] = sigmoid(scores.plain[i]);
#else
    float largest = LOWEST, total = 0.0f;
    UNROLL for (u32 i = 0; i < EXPERTS_PER_LANE; i++) largest = fmax(largest, scores.plain[i]);
    largest = warp_max(largest);
    UNROLL for (u32 i = 0; i < EXPERTS_PER_LANE; i++) total += scores.plain[i] = exp(scores.plain[i] - largest);
    total = warp_sum(total);
    UNROLL for (u32 i = 0; i < EXPERTS_PER_LANE; i++) scores.plain[i] /= total;
#endif
    UNROLL for (u32 i = 0; i < EXPERTS_PER_LANE; i++) scores.ranking[i] += scores.plain[i];
    return scores;
}

#define GROUP_SIZE (EXPERTS / GROUPS)

// Lowers the keys of the experts that are not in the best USED_GROUPS groups. Lane g ranks group g.
INLINE void keep_best_groups(THREAD u32* keys, Scores scores, u32 lane) {
    float worth = LOWEST;
    for (u32 group = 0; group < GROUPS; group++) {
        float first = LOWEST, second = LOWEST;
        UNROLL for (u32 i = 0; i < EXPERTS_PER_LANE; i++) {
            float key = (32 * i + lane) / GROUP_SIZE == group ? scores.ranking[i] : LOWEST;
            second = fmax(second, key < first ? key : first), first = fmax(first, key);
        }
        float best = warp_max(first);
        u32 holder = warp_largest(first == best ? lane : 0);
        float next = warp_max(lane == holder ? second : first);
        if (lane == group) worth = SIGMOID && GROUP_SIZE > 1 ? best + next : best;
    }
    u32 rank = 0;
    for (u32 group = 0; group < GROUPS; group++) {
        u32 other = shuffle(sort_key(worth), group);
        if (other > sort_key(worth) || (other == sort_key(worth) && group < lane)) rank++;
    }
    UNROLL for (u32 i = 0; i < EXPERTS_PER_LANE; i++) {
        if (shuffle(rank, (32 * i + lane) / GROUP_SIZE % 32) >= USED_GROUPS) keys[i] = smaller(keys[i], 1);
    }
}

// Lane r gets the pick of rank r. Of equal experts, the earlier wins.
INLINE Pick choose(Scores scores, u32 lane) {
    // A key of 0 marks an expert that is taken, or that does not exist.
    u32 keys[EXPERTS_PER_LANE];
    UNROLL for (u32 i = 0; i < EXPERTS_PER_LANE; i++) {
        keys[i] = 32 * i + lane < EXPERTS ? larger(sort_key(scores.ranking[i]), 1) : 0;
    }
    if (GROUPS > 1) keep_best_groups(keys, scores, lane);
    Pick pick = {0, 0.0f};
    float total = 0.0f;
    UNROLL for (u32 rank = 0; rank < TOP_K; rank++) {
        u32 best = 0, expert = 0;
        float score = 0.0f;
        UNROLL for (u32 i = 0; i < EXPERTS_PER_LANE; i++) {
            if (keys[i] > best) best = keys[i], expert = 32 * i + lane, score = scores.plain[i];
        }
        u32 top = warp_largest(best);
        expert = ~warp_largest(best == top ? ~expert : 0);
        score = float_of(shuffle(bits_of(score), expert % 32));
        total += score;
        if (lane == rank) pick.expert = expert, pick.weight = score;
        UNROLL for (u32 i = 0; i < EXPERTS_PER_LANE; i++) keys[i] = 32 * i + lane == expert ? 0 : keys[i];
    }
    pick.weight = pick.weight / (NORMALIZE ? total + 1e-20f : 1.0f) * MIXTURE_SCALE;
    return pick;
}

struct Router {
    DEVICE const float* logits;
    DEVICE const float* bias;
    // These two may be null.
    DEVICE float* scores;
    DEVICE float* ranking;
    DEVICE Pick* picks;
};

INLINE void store_pick(DEVICE Pick* picks, Pick pick, u32 lane) {
    if (lane < TOP_K) picks[lane].expert = pick.expert, picks[lane].weight = pick.weight;
}

// Writes a token's scores and picks, and returns as `choose` does.
INLINE Pick route_token(CONSTANT Router& router, u32 token, u32 lane) {
    Scores scores = score_experts(router.logits + token * EXPERTS, router.bias, lane);
    UNROLL for (u32 i = 0; i < EXPERTS_PER_LANE; i++) {
        u32 expert = 32 * i + lane;
        if (expert < EXPERTS && router.scores != nullptr) {
            router.scores[token * EXPERTS + expert] = scores.plain[i];
            router.ranking[token * EXPERTS + expert] = scores.ranking[i];
        }
    }
    Pick pick = choose(scores, lane);
    store_pick(router.picks + token * TOP_K, pick, lane);
    return pick;
}
