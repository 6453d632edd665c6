// Converts rows once for all the blocks that will multiply with them. A block takes one row.

struct Arguments {
    DEVICE const uint4* source;
    DEVICE const uint4* norm;
    DEVICE uint4* out;
    // With LISTED, the rows to convert.
    DEVICE const u32* order;
    // Whether it shares no data with the kernel before, which has awaited all others.
    u64 is_beside;
};

KERNEL {
    SHARED_ARRAY(float, partials, PARTIALS);
    if (!a.is_beside) await_inputs();
    admit_next();
    u64 row = LISTED ? a.order[BLOCK_ID.x] : BLOCK_ID.x;
    convert_row(a.source + row * (LENGTH / 4), a.norm, a.out + row * INPUT_QUADS, partials, THREAD_ID);
    if (a.is_beside) await_inputs();
}
