// Hopper only. The bits of product_vector.cu for 16 tokens at a time, with its dot products on the tensor cores.
//
// A block takes 32 rows at a time, a chunk of 32 pieces after another. The four neighbouring lanes of warp w have
// pieces w, 8 + w, 16 + w and 24 + w, so each does the sum of one of that kernel's lanes, for four rows. A tensor core
// would add the four together. So each gets two columns of the right matrix to itself, for a pair of tokens, in which
// the others' rows are 0.

#define CHUNKS CEIL_DIV(PIECES, 32)
#define CHUNK_BYTES (1024 / BLOCK_LEN * BLOCK_BYTES)
#define PAIRS (TOKENS / 2)
// A token's results, padded to keep neighbouring pairs in different banks.
#define RESULTS 36

// Where the inputs for a run lie, counted in pairs of tokens.
INLINE u32 input_place(u32 pair, u32 piece, u32 side) {
    return (((pair * CHUNKS + piece / 32) * 8 + piece % 8) * 2 + side) * 4 + piece % 32 / 8;
}

// Chunk `turn` of those that the block goes through.
INLINE u32 first_row(u32 turn) { return (BLOCK_ID.y + turn / CHUNKS * gridDim.y) * 32; }
INLINE Bytes chunk_of(const Arguments& a, Tile tile, u32 turn, u32 row) {
    return weight_row(a, tile, first_row(turn) + row) + turn % CHUNKS * CHUNK_BYTES;
}

// Four lanes of each warp start copying a row each.
INLINE void request(const Arguments& a, Tile tile, u32 turn, uint4* ring, u64* barriers) {
    u32 row = THREAD_ID / 8;
    if (THREAD_ID % 8 != 0 || first_row(turn) >= MATRICES * a.rows) return;
    Bytes from = chunk_of(a, tile, turn, row);
    u32 skew = skew_of(from, CHUNK_BYTES);
    u32 bytes = (skew + smaller(CHUNK_BYTES, ROW_BYTES - turn % CHUNKS * CHUNK_BYTES) + 15) & ~15u;
    announce(barriers + turn % STAGES, bytes);
    copy_bulk(ring + (turn % STAGES * 32 + row) * LINE_QUADS, from - skew, bytes, barriers + turn % STAGES);
}

KERNEL {
    SHARED_ARRAY(uint4, ring, STAGES * 32 * LINE_QUADS);
    SHARED_ARRAY(u64, barriers, STAGES);
    SHARED_ARRAY(uint4, codes, PAIRS * CHUNKS * 128);
    SHARED_ARRAY(uint4, factors, PAIRS * CHUNKS * 64);
    SHARED_ARRAY(float, results, 8 * TOKENS * RESULTS);
    u32 member = THREAD_ID, warp = member / 32, group = member % 32 / 4, part = member % 4;
    Tile tile = tile_at(a, BLOCK_ID.x);
    if (member < STAGES) open_barrier(barriers + member, 32);
    block_barrier();
    for (u32 turn = 0; turn < STAGES - 1; turn++) request(a, tile, turn, ring, barriers);
    await_inputs();
    admit_next();

    // A piece past the end of a row repeats the last one's inputs, and gets a scale of 0.
    for (u32 run = member; run < CHUNKS * 64; run += THREADS) {
        u32 source = smaller(run, COLUMNS / 16 - 1);
        UNROLL for (u32 pair = 0; pair < PAIRS; pair++) {
            if (pair % 4 == 0 && 2 * pair >= tile.count) break;
            u32 place = input_place(pair, piece_of(run), run / GAP % 2);
            uint2 both[2];
            UNROLL for (u32 i = 0; i < 2; i++) {
                const uint4* input = a.input + input_row(a, tile, 2 * pair + i) * INPUT_QUADS;
                codes[2 * place + i] = input[place_of(source)];
                both[i] = ((const uint2*)(input + PADDED_RUNS))[source];
            }
            if (run != source) both[0].x = both[1].x = 0;
            factors[place] = quad_of(both[0].x, both[0].y, both[1].x, both[1].y);
        }
    }

    // Three lanes of four never load these, and keep their zeros.
    uint4 right[4] = {};
    ROLLED for (u32 start = 0; first_row(start) < MATRICES * a.rows; start += CHUNKS) {
        float sums[TOKENS][4] = {};
        ROLLED for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
            u32 turn = start + chunk, own = 8 * part + warp;
            await_phase(barriers + turn % STAGES, turn / STAGES);
            // All have now read the chunk before, so its stage is free.
            block_barrier();
            request(a, tile, turn + STAGES - 1, ring, barriers);
            Piece pieces[4];
            UNROLL for (u32 i = 0; i < 4; i++) {
                Bytes line = (Bytes)(ring + (turn % STAGES * 32 + 8 * i + group) * LINE_QUADS);
                u32 piece = PIECES % 32 == 0 ? own : smaller(own, PIECES - 1 - 32 * chunk);
                pieces[i] = read_piece(line + skew_of(chunk_of(a, tile, turn, 8 * i + group), CHUNK_BYTES), piece);
            }
            u32 first_place = chunk * 64 + warp * 8 + part;
            const uint4 *own_codes = codes + 2 * first_place + group % 2, *own_factors = factors + first_place;
            UNROLL for (u32 pair = 0; pair < PAIRS; pair++) {
                if (pair == 4 && tile.count <= 8) break;
                UNROLL for (u32 side = 0; side < 2; side++) {
                    uint4& inputs = right[pair % 2 * 2 + side];
                    if (group / 2 == part) inputs = own_codes[2 * input_place(pair, 0, side)];
                    Floats both = floats_of(own_factors[input_place(pair, 0, side)]);
                    UNROLL for (u32 i = 0; i < 4; i += 2) {
                        const u32 *upper = pieces[i].runs[side].codes.at, *lower = pieces[i + 1].runs[side].codes.at;
                        int rounder = (int)bits_of(ROUNDER), raised[4] = {rounder, rounder, rounder, rounder};
                        multiply_bytes(raised, quad_of(upper[0], lower[0], upper[1], lower[1]), inputs.x, inputs.y);
                        multiply_bytes(raised, quad_of(upper[2], lower[2], upper[3], lower[3]), inputs.z, inputs.w);
                        UNROLL for (u32 j = 0; j < 4; j++) {
                            float& sum = sums[2 * pair + j % 2][i + j / 2];
                            Run run = pieces[i + j / 2].runs[side];
                            sum = add_run(sum, run, raised[j], both.at[j % 2 * 2], both.at[j % 2 * 2 + 1]);
                        }
                    }
                }
            }
        }

        // The sums are added in the order of `fold`: first over the four lanes, which leaves each two of eight tokens.
        UNROLL for (u32 first = 0; first < TOKENS; first += 8) {
            if (first >= tile.count) break;
            UNROLL for (u32 mask = 2; mask > 0; mask /= 2) {
                UNROLL for (u32 i = 0; i < 16; i++) {
                    if (i >= 8 * mask) continue;
                    float low = sums[first + i / 4][i % 4], high = sums[first + 2 * mask + i / 4][i % 4];
                    bool upper = (part & mask) != 0;
                    sums[first + i / 4][i % 4] = (upper ? high : low) + exchange(upper ? low : high, mask);
                }
            }
            UNROLL for (u32 i = 0; i < 8; i++) {
                u32 token = first + 2 * part + i / 4;
                results[(warp * TOKENS + token) * RESULTS + i % 4 * 8 + group] = sums[first + i / 4][i % 4];
            }
        }
        block_barrier();
        for (u32 index = member * MATRICES; index < tile.count * 32; index += THREADS * MATRICES) {
            float totals[MATRICES];
            UNROLL for (u32 i = 0; i < MATRICES; i++) {
                const float* first = results + index / 32 * RESULTS + index % 32 + i;
                float of[8];
                UNROLL for (u32 w = 0; w < 8; w++) of[w] = first[w * TOKENS * RESULTS];
                totals[i] = ((of[0] + of[4]) + (of[2] + of[6])) + ((of[1] + of[5]) + (of[3] + of[7]));
            }
            u32 row = (first_row(start) + index % 32) / MATRICES;
            float* out = a.output + output_row(a, tile, index / 32) * a.output_stride;
            if (row < a.rows) deliver(a, tile, out, row, totals[0], totals[MATRICES - 1]);
        }
    }
}
