// Metal only. 32 tokens times 128 rows on SIMD-group matrices of 8 by 8 floats, a piece of 32 columns at a time.
// Each thread unpacks one row, and each of four warps multiplies 32 rows with all the tokens.

KERNEL {
    // A line for each token.
    SHARED_ARRAY(uint4, inputs, TOKENS * 8);
    // A line of THREADS rows for each column of the piece. At the end it holds a line of results for each token.
    SHARED_ARRAY(float, lines, 32 * THREADS);
    u32 member = THREAD_ID, first_row = member / 32 * 32, block_row = BLOCK_ID.y * THREADS;
    Tile tile = tile_at(a, BLOCK_ID.x);
    Bytes row = weight_row(a, tile, block_row + member);
    DEVICE const uint4* input = a.input + input_row(a, tile, member / 4) * INPUT_QUADS;
    Square sums[4][4];
    UNROLL for (u32 i = 0; i < 16; i++) sums[i / 4][i % 4] = zero_square();

    ROLLED for (u32 index = 0; index < PIECES; index++) {
        Piece piece = read_piece(row, index);
        block_barrier();
        UNROLL for (u32 side = 0; side < 2; side++) {
            inputs[member / 4 * 8 + 4 * side + member % 4] = input[4 * run_of(index, side) + member % 4];
            UNROLL for (u32 word = 0; word < 4; word++) {
                Floats weights = dequantize(piece.runs[side], word);
                UNROLL for (u32 i = 0; i < 4; i++) lines[(16 * side + 4 * word + i) * THREADS + member] = weights.at[i];
            }
        }
        block_barrier();
        UNROLL for (u32 column = 0; column < 32; column += 8) {
            Square right[4];
            UNROLL for (u32 n = 0; n < 4; n++) {
                right[n] = load_square(lines + column * THREADS + first_row + 8 * n, THREADS);
            }
            UNROLL for (u32 m = 0; m < 4; m++) {
                if (8 * m >= tile.count) continue;
                Square left = load_square((SHARED const float*)inputs + 8 * m * 32 + column, 32);
                UNROLL for (u32 n = 0; n < 4; n++) add_square_product(sums[m][n], left, right[n]);
            }
        }
    }

    block_barrier();
    UNROLL for (u32 i = 0; i < 16; i++) {
        store_square(sums[i / 4][i % 4], lines + i / 4 * 8 * THREADS + first_row + i % 4 * 8, THREADS);
    }
    block_barrier();
    for (u32 index = member * MATRICES; index < tile.count * THREADS; index += THREADS * MATRICES) {
        u32 column = (block_row + index % THREADS) / MATRICES;
        DEVICE float* out = a.output + output_row(a, tile, index / THREADS) * a.output_stride;
        if (column < a.rows) deliver(a, tile, out, column, lines[index], lines[index + MATRICES - 1]);
    }
}
