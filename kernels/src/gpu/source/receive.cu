// Waits for the CPU to deliver the outputs of some branches, and brings them to the others. A block takes one.
// The mailbox is the host's memory; see cpu/mailbox.rs.
// With ANSWERED there is a block for each pick, and its tile says whether the CPU has it: see relay.rs.

struct Arguments {
    DEVICE const volatile u32* delivered;
    DEVICE const volatile u32* branches;
    DEVICE const volatile u64* rows;
    DEVICE u64* outputs;
    u64 number;
    DEVICE const volatile Tile* tiles;
};

#define PAIRS (HIDDEN / 2)

KERNEL {
    admit_next();
    u32 branch = ANSWERED ? BLOCK_ID.x : a.branches[BLOCK_ID.x], row = BLOCK_ID.x, number = (u32)a.number;
    if (ANSWERED) {
        if (a.tiles[branch].count != 0 || a.tiles[branch].first == 0) return await_inputs();
        row = a.tiles[branch].first - 1, number = (u32)(u64)a.tiles[branch].up;
    }
    while (THREAD_ID == 0 && *a.delivered != number) {}
    block_barrier();
    u64 pairs[CEIL_DIV(PAIRS, THREADS)];
    UNROLL for (u32 i = 0; i < PAIRS; i += THREADS) {
        pairs[i / THREADS] = a.rows[row * PAIRS + smaller(i + THREAD_ID, PAIRS - 1)];
    }
    await_inputs();
    UNROLL for (u32 i = 0; i < PAIRS; i += THREADS) {
        if (i + THREAD_ID < PAIRS) a.outputs[branch * PAIRS + i + THREAD_ID] = pairs[i / THREADS];
    }
}
