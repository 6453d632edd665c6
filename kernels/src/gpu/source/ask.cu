// Sends the host one token's routes, and then their number. It is one block. See relay.rs.

struct Arguments {
    DEVICE const uint4* from;
    DEVICE uint4* to;
    DEVICE volatile u32* asked;
    u64 quads, number;
};

KERNEL {
    await_inputs();
    admit_next();
    for (u32 quad = THREAD_ID; quad < a.quads; quad += THREADS) a.to[quad] = a.from[quad];
    block_barrier();
    if (THREAD_ID == 0) publish_to_host(), *a.asked = (u32)a.number;
}
