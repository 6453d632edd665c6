// Finds the largest value in each of SHARES shares of each row. A block takes one share.
// Of equal values the first wins, and one that is not finite beats all, so that the host gets to see it.

struct Arguments {
    DEVICE const float* values;
    // An index and its value's bits, for each block.
    DEVICE uint2* winners;
    u64 length;
};

// Every lane gets the largest key, and the lowest index that has it.
INLINE uint2 warp_winner(u32 key, u32 index) {
    u32 best = warp_largest(key);
    return pair_of(best, ~warp_largest(key == best ? ~index : 0));
}

KERNEL {
    SHARED_ARRAY(u32, keys, WARPS);
    SHARED_ARRAY(u32, indices, WARPS);
    await_inputs();
    admit_next();
    DEVICE const float* row = a.values + BLOCK_ID.y * a.length;
    u32 lane = THREAD_ID % 32, key = 0, index = 0;
    for (u32 at = BLOCK_ID.x * THREADS + THREAD_ID; at < a.length; at += SHARES * THREADS) {
        // Adding 0 makes the two zeros equal.
        u32 own = (bits_of(row[at]) >> 23 & 255) == 255 ? ~0u : sort_key(row[at] + 0.0f);
        if (own > key) key = own, index = at;
    }
    uint2 winner = warp_winner(key, index);
    if (lane == 0) keys[THREAD_ID / 32] = winner.x, indices[THREAD_ID / 32] = winner.y;
    block_barrier();
    index = warp_winner(keys[lane % WARPS], indices[lane % WARPS]).y;
    if (THREAD_ID == 0) a.winners[BLOCK_ID.y * SHARES + BLOCK_ID.x] = pair_of(index, bits_of(row[index]));
}
