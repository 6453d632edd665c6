// Waits for the host's answer, and leaves its tiles for the kernels that follow. A thread takes a word. See relay.rs.

struct Arguments {
    DEVICE const volatile u64* answer;
    DEVICE u64* tiles;
    u64 words, number;
};

KERNEL {
    SHARED_ARRAY(u32, tags, WARPS);
    admit_next();
    u64 word = 0;
    while (THREAD_ID < a.words && word >> 56 != a.number && word >> 56 != ABANDONED) word = a.answer[THREAD_ID];
    // An answer may be abandoned while it is being read, and half a tile must not be used.
    u32 tag = warp_largest((u32)(word >> 56));
    if (THREAD_ID % 32 == 0) tags[THREAD_ID / 32] = tag;
    block_barrier();
    bool is_abandoned = warp_largest(tags[THREAD_ID % WARPS]) == ABANDONED;
    await_inputs();
    if (THREAD_ID < a.words) a.tiles[THREAD_ID] = is_abandoned ? 0 : word << 8 >> 8;
}
