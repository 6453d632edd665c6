// Waits for the CPU to deliver the outputs of some branches, and brings them to the others. A block takes one.
// The mailbox is the host's memory; see cpu/mailbox.rs.

struct Arguments {
    DEVICE const volatile u32* delivered;
    DEVICE const volatile u32* branches;
    DEVICE const volatile u64* rows;
    DEVICE u64* outputs;
    u64 number;
};

#define PAIRS (HIDDEN / 2)

KERNEL {
    admit_next();
    u32 branch = a.branches[BLOCK_ID.x];
    while (THREAD_ID == 0 && *a.delivered != (u32)a.number) {}
    block_barrier();
    u64 pairs[CEIL_DIV(PAIRS, THREADS)];
    UNROLL for (u32 i = 0; i < PAIRS; i += THREADS) {
        pairs[i / THREADS] = a.rows[BLOCK_ID.x * PAIRS + smaller(i + THREAD_ID, PAIRS - 1)];
    }
    await_inputs();
    UNROLL for (u32 i = 0; i < PAIRS; i += THREADS) {
        if (i + THREAD_ID < PAIRS) a.outputs[branch * PAIRS + i + THREAD_ID] = pairs[i / THREADS];
    }
}
