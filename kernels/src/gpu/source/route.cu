// Scores and picks for a batch. A block is one warp, and takes one token for one of two routers.

struct Router {
    DEVICE const float* logits;
    DEVICE const float* bias;
    // These two may be null.
    DEVICE float* scores;
    DEVICE float* ranking;
    DEVICE Pick* picks;
};

struct Arguments {
    Router routers[2];
};

KERNEL {
    await_inputs();
    admit_next();
    CONSTANT Router& router = a.routers[BLOCK_ID.y];
    u32 lane = THREAD_ID, token = BLOCK_ID.x;
    Scores scores = score_experts(router.logits + token * EXPERTS, router.bias, lane);
    UNROLL for (u32 i = 0; i < EXPERTS_PER_LANE; i++) {
        u32 expert = 32 * i + lane;
        if (expert < EXPERTS && router.scores != nullptr) {
            router.scores[token * EXPERTS + expert] = scores.plain[i];
            router.ranking[token * EXPERTS + expert] = scores.ranking[i];
        }
    }
    Pick pick = choose(scores, lane);
    if (lane < TOP_K) {
        router.picks[token * TOP_K + lane].expert = pick.expert;
        router.picks[token * TOP_K + lane].weight = pick.weight;
    }
}
