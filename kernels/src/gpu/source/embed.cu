// Turns a batch's embeddings into floats, with the bits of `Embeddings::decode`. A thread takes four values of a row.

struct Arguments {
    Bytes rows;
    DEVICE uint4* out;
    u64 scale_bits;
};

KERNEL {
    await_inputs();
    admit_next();
    u32 quad = BLOCK_ID.y * THREADS + THREAD_ID;
    if (quad >= COLUMNS / 4) return;
    Bytes row = a.rows + (u64)BLOCK_ID.x * ROW_BYTES;
#if QUANTIZED
    Piece piece = read_piece(row, piece_of(quad / 4));
    // Constant indices keep the piece in registers.
    Floats four = dequantize(piece.runs[0], 0);
    UNROLL for (u32 i = 1; i < 8; i++) {
        if (quad / 4 / GAP % 2 == i / 4 && quad % 4 == i % 4) four = dequantize(piece.runs[i / 4], i % 4);
    }
#else
    Floats four = read_floats(row, quad);
#endif
    Words words;
    UNROLL for (u32 i = 0; i < 4; i++) words.at[i] = bits_of(four.at[i] * float_of((u32)a.scale_bits));
    a.out[(u64)BLOCK_ID.x * (COLUMNS / 4) + quad] = quad_of(words.at[0], words.at[1], words.at[2], words.at[3]);
}
