// Sorts a batch's branches by their experts, and cuts each expert's into tiles of up to TOKENS. Eight lanes take a
// branch, and write the tile at the branch's place in that order: an empty one, unless a tile starts there.

struct Arguments {
    // An expert and a weight for each of the first `routed` branches. The others are the shared expert's.
    DEVICE const uint2* picks;
    // Both have the tiles of the gate and up matrices, then those of the down matrices.
    DEVICE const Tile* table;
    DEVICE Tile* tiles;
    DEVICE u32* order;
    u64 routed, branches;
};

KERNEL {
    SHARED_ARRAY(u32, experts, MOST_BRANCHES);
    await_inputs();
    admit_next();
    u32 branches = (u32)a.branches, branch = (BLOCK_ID.x * THREADS + THREAD_ID) / 8;
    for (u32 other = THREAD_ID; other < branches; other += THREADS) {
        experts[other] = other < a.routed ? a.picks[other].x : EXPERTS;
    }
    block_barrier();

    u32 expert = experts[smaller(branch, branches - 1)], start = 0, rank = 0, total = 0;
    for (u32 other = THREAD_ID % 8; other < branches; other += 8) {
        start += experts[other] < expert ? 1 : 0;
        total += experts[other] == expert ? 1 : 0;
        rank += experts[other] == expert && other < branch ? 1 : 0;
    }
    UNROLL for (u32 mask = 4; mask > 0; mask /= 2) {
        start += shuffle_xor(start, mask), total += shuffle_xor(total, mask), rank += shuffle_xor(rank, mask);
    }
    if (branch >= branches || THREAD_ID % 8 != 0) return;
    UNROLL for (u32 part = 0; part < 2; part++) {
        DEVICE const Tile* from = a.table + part * (EXPERTS + 1) + expert;
        DEVICE Tile* to = a.tiles + part * branches + start + rank;
        to->weights = from->weights, to->up = from->up, to->bias = from->bias, to->up_bias = from->up_bias;
        to->first = start + rank;
        to->count = rank % TOKENS == 0 ? smaller(total - rank, TOKENS) : 0;
    }
    a.order[start + rank] = branch;
}
