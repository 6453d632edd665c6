// Dot products of ROWS weight rows with TOKENS input rows.

#define UNITS (QUANTIZED ? PIECES : COLUMNS / 4)

struct Operands {
    Bytes rows[ROWS];
    INPUT const uint4* inputs[TOKENS];
    // Of those inputs, so many are needed.
    u32 count;
    // Where the columns start in an input row.
    u32 first_run;
};

// Indexed by `token * ROWS + row`. Their number is a power of two.
#define SUMS (TOKENS * ROWS)
struct Sums {
    float at[SUMS];
};

INLINE float add_products(float sum, Floats weights, Floats inputs) {
    UNROLL for (u32 i = 0; i < 4; i++) sum = fma(weights.at[i], inputs.at[i], sum);
    return sum;
}

#if QUANTIZED
// `base` is a multiple of 32, so a lane works out where its piece lies in a block only once.
INLINE Piece piece_at(Bytes row, u32 base, u32 unit) {
    return read_piece(row + base / 32 * (1024 / BLOCK_LEN * BLOCK_BYTES), unit);
}
#endif

// `add_unit` adds unit `base + unit` of the columns: a piece of quantized weights, or four floats.
#if FORM == FORM_Q8
// projection/as_on_gpu.rs has the same bits.
INLINE void add_unit(THREAD Sums& sums, THREAD const Operands& operands, u32 base, u32 unit) {
    Piece pieces[ROWS];
    UNROLL for (u32 row = 0; row < ROWS; row++) pieces[row] = piece_at(operands.rows[row], base, unit);
    UNROLL for (u32 token = 0; token < TOKENS; token++) {
        // A branch for each of many tokens would keep their loads from overlapping.
        if (token > 0 && (TOKENS <= 4 || token % 4 == 0) && token >= operands.count) return;
        INPUT const uint4* input = operands.inputs[token];
        UNROLL for (u32 side = 0; side < 2; side++) {
            u32 index = operands.first_run + run_of(unit, side);
            Words codes = words_of((input + 2 * base)[place_of(index)]);
            uint2 factors = ((INPUT const uint2*)(input + PADDED_RUNS + base))[index];
            UNROLL for (u32 row = 0; row < ROWS; row++) {
                Run run = pieces[row].runs[side];
                int raised = (int)bits_of(ROUNDER);
                UNROLL for (u32 i = 0; i < 4; i++) raised = dot_bytes(run.codes.at[i], codes.at[i], raised);
                u32 place = token * ROWS + row;
                sums.at[place] = add_run(sums.at[place], run, raised, float_of(factors.x), float_of(factors.y));
            }
        }
    }
}
#else
INLINE void add_unit(THREAD Sums& sums, THREAD const Operands& operands, u32 base, u32 unit) {
    UNROLL for (u32 row = 0; row < ROWS; row++) {
#if QUANTIZED
        Piece piece = piece_at(operands.rows[row], base, unit);
        UNROLL for (u32 token = 0; token < TOKENS; token++) {
            INPUT const uint4* input = operands.inputs[token] + 8 * base;
            UNROLL for (u32 side = 0; side < 2; side++) {
                u32 index = operands.first_run + run_of(unit, side);
                float product = 0.0f;
                UNROLL for (u32 i = 0; i < 4; i++) {
                    product = add_products(product, dequantize(piece.runs[side], i), floats_of(input[4 * index + i]));
                }
                sums.at[token * ROWS + row] += product;
            }
        }
#else
        Floats weights = read_floats(operands.rows[row], base + unit);
        UNROLL for (u32 token = 0; token < TOKENS; token++) {
            Floats inputs = floats_of(operands.inputs[token][4 * operands.first_run + base + unit]);
            sums.at[token * ROWS + row] = add_products(sums.at[token * ROWS + row], weights, inputs);
        }
#endif
    }
}
#endif

// The sums over units `first`, `first + LANES` and so on. DEPTH units are unrolled, so that their loads overlap.
INLINE Sums dot_share(THREAD const Operands& operands, u32 first) {
    Sums sums;
    UNROLL for (u32 i = 0; i < SUMS; i++) sums.at[i] = 0.0f;
    ROLLED for (u32 start = 0; start < UNITS; start += DEPTH * LANES) {
        UNROLL for (u32 step = 0; step < DEPTH; step++) {
            u32 base = start + step * LANES;
            if (UNITS % (DEPTH * LANES) != 0 && base + first >= UNITS) continue;
            add_unit(sums, operands, LANES > 1 ? base : 0, LANES > 1 ? first : base);
        }
    }
    return sums;
}

#define FOLDED (SUMS < 32 ? SUMS : 32)

// Adds up FOLDED sums from `first` on over the warp, with the bits of `warp_sum` and far fewer shuffles: lanes swap
// halves of their sums for as long as they have several. A lane ends with sum `first + lane * FOLDED / 32`.
INLINE float fold(THREAD Sums& sums, u32 first, u32 lane) {
    UNROLL for (u32 mask = 16; mask > 0; mask /= 2) {
        u32 kept = FOLDED * mask / 32;
        bool upper = (lane & mask) != 0;
        if (kept == 0) sums.at[first] += exchange(sums.at[first], mask);
        UNROLL for (u32 i = 0; i < 16; i++) {
            if (i >= kept) continue;
            float low = sums.at[first + i], high = sums.at[first + i + kept];
            sums.at[first + i] = (upper ? high : low) + exchange(upper ? low : high, mask);
        }
    }
    return sums.at[first];
}
