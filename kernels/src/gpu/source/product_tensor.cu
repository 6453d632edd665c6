// CUDA only. 128 tokens times 128 rows on the tensor cores, in halves with FP32 sums, 64 columns at a time.
// Eight warps each take 32 rows, and every other 16 tokens.

// Starts copying the inputs of a step, in the order of the weights' runs. `lines` are this thread's four tokens.
INLINE void fetch_inputs(SHARED uint4* to, Bytes input, THREAD const u32* lines, u32 count, u32 step, u32 member) {
    u32 chunk = member % 8, column = 2 * run_of(2 * step + chunk / 4, chunk / 2 % 2) + chunk % 2;
    UNROLL for (u32 i = 0; i < 4; i++) {
        u32 token = member / 8 + 32 * i;
        if (token < count) copy_async(to + chunk_at(token, chunk), input + 16 * ((u64)lines[i] * INPUT_QUADS + column));
    }
}

KERNEL {
    SHARED_ARRAY(uint4, inputs, 2 * 1024);
    SHARED_ARRAY(uint4, weights, 1024);
    await_inputs();
    admit_next();
    u32 member = THREAD_ID, lane = member % 32, first_token = member / 128 * 16, first_row = member / 32 % 4 * 32;
    Tile tile = tile_at(a, BLOCK_ID.x);
    Bytes row = weight_row(a, tile, BLOCK_ID.y * 128 + member / 2);
    u32 lines[4];
    UNROLL for (u32 i = 0; i < 4; i++) lines[i] = (u32)input_row(a, tile, member / 8 + 32 * i);
    float sums[4][4][4];
    UNROLL for (u32 i = 0; i < 64; i++) sums[i / 16][i / 4 % 4][i % 4] = 0.0f;

    fetch_inputs(inputs, (Bytes)a.input, lines, tile.count, 0, member);
    close_copies();
    ROLLED for (u32 step = 0; step < COLUMNS / 64; step++) {
        u32 ahead = step * (ROW_BYTES / (COLUMNS / 64)) + 192 + member % 2 * 64;
        if (ahead < ROW_BYTES) prefetch_line(row + ahead);
        Halves halves = read_halves(row, 2 * step + member % 2);
        block_barrier();
        if (step + 1 < COLUMNS / 64) {
            fetch_inputs(inputs + (step + 1) % 2 * 1024, (Bytes)a.input, lines, tile.count, step + 1, member);
        }
        UNROLL for (u32 i = 0; i < 4; i++) {
            weights[chunk_at(member / 2, member % 2 * 4 + i)] =
                quad_of(halves.at[4 * i], halves.at[4 * i + 1], halves.at[4 * i + 2], halves.at[4 * i + 3]);
        }
        close_copies();
        await_copies_but_last();
        block_barrier();
        UNROLL for (u32 run = 0; run < 4; run++) {
            uint4 right[2];
            UNROLL for (u32 i = 0; i < 2; i++) {
                u32 line = first_row + 16 * i + lane / 16 * 8 + lane % 8;
                right[i] = load_matrices(weights + chunk_at(line, 2 * run + lane / 8 % 2));
            }
            UNROLL for (u32 m = 0; m < 4; m++) {
                if (TILES == TILES_LISTED && first_token + 32 * m >= tile.count) continue;
                u32 line = first_token + 32 * m + lane % 16;
                uint4 left = load_matrices(inputs + step % 2 * 1024 + chunk_at(line, 2 * run + lane / 16));
                UNROLL for (u32 i = 0; i < 2; i++) {
                    multiply_matrices(sums[m][2 * i], left, right[i].x, right[i].y);
                    multiply_matrices(sums[m][2 * i + 1], left, right[i].z, right[i].w);
                }
            }
        }
    }

    UNROLL for (u32 m = 0; m < 8; m++) {
        u32 token = first_token + m / 2 * 32 + m % 2 * 8 + lane / 4;
        if (token >= tile.count) continue;
        float scale = token_scale(a, tile, token);
        DEVICE float* out = a.output + output_row(a, tile, token) * a.output_stride;
        UNROLL for (u32 n = 0; n < 4; n++) {
            u32 column = (BLOCK_ID.y * 128 + first_row + 8 * n + lane % 4 * 2) / MATRICES;
            float even = sums[m / 2][n][m % 2 * 2] * scale, odd = sums[m / 2][n][m % 2 * 2 + 1] * scale;
            if (column < a.rows) deliver_pair(a, tile, out, column, even, odd);
        }
    }
}
