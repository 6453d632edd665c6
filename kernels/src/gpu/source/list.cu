// Sorts a batch's branches by their experts, and cuts each expert's into tiles of up to TOKENS. A thread takes a
// branch, and writes the tile at the branch's place in that order: an empty one, unless a tile starts there.

struct Arguments {
    // An expert and a weight for each branch.
    DEVICE const uint2* picks;
    DEVICE const Tile* table;
    DEVICE Tile* tiles;
    DEVICE u32* order;
    u64 branches;
};

KERNEL {
    SHARED_ARRAY(u32, experts, MOST_BRANCHES);
    await_inputs();
    admit_next();
    u32 branches = (u32)a.branches, branch = BLOCK_ID.x * THREADS + THREAD_ID;
    for (u32 other = THREAD_ID; other < branches; other += THREADS) experts[other] = a.picks[other].x;
    block_barrier();
    if (branch >= branches) return;

    u32 expert = experts[branch], start = 0, rank = 0, total = 0;
    for (u32 other = 0; other < branches; other++) {
        start += experts[other] < expert ? 1 : 0;
        total += experts[other] == expert ? 1 : 0;
        rank += experts[other] == expert && other < branch ? 1 : 0;
    }
    DEVICE const Tile* from = a.table + expert;
    DEVICE Tile* to = a.tiles + start + rank;
    to->weights = from->weights, to->up = from->up, to->bias = from->bias, to->up_bias = from->up_bias;
    to->first = start + rank;
    to->count = rank % TOKENS == 0 ? smaller(total - rank, TOKENS) : 0;
    a.order[start + rank] = branch;
}
