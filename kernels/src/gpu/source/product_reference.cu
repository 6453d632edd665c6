// A thread computes one result by itself, from the first column to the last.

KERNEL {
    await_inputs();
    admit_next();
    Tile tile = tile_at(a, BLOCK_ID.x);
    u32 row = BLOCK_ID.y * THREADS + THREAD_ID;
    if (row >= a.rows) return;
    Operands operands;
    UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
        operands.rows[matrix] = weight_row(a, tile, row * MATRICES + matrix);
    }
    operands.inputs[0] = a.input + input_row(a, tile, 0) * INPUT_QUADS;
    operands.first_run = 0;
    Sums sums = dot_share(operands, 0);
    deliver(a, tile, a.output + output_row(a, tile, 0) * a.output_stride, row, sums.at[0], sums.at[MATRICES - 1]);
}
