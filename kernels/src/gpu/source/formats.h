// The layout of each weight format. FORMAT selects one, and a row has COLUMNS weights.
//
// A row is read in pieces of 32 weights. A piece is two runs of 16 whose codes share their bytes, GAP runs apart.

#define F32 0
#define F16 1
#define BF16 30
#define Q4_0 2
#define Q4_1 3
#define Q5_0 6
#define Q5_1 7
#define Q8_0 8
#define Q2_K 10
#define Q3_K 11
#define Q4_K 12
#define Q5_K 13
#define Q6_K 14
#define IQ2_XXS 16
#define IQ2_XS 17
#define IQ3_XXS 18
#define IQ4_NL 20
#define IQ3_S 21
#define IQ2_S 22
#define IQ4_XS 23
#define MXFP4 39
#define Q2_0 42

#define QUANTIZED (BLOCK_LEN > 1)
#define ROW_BYTES (COLUMNS / BLOCK_LEN * BLOCK_BYTES)
#define PIECES (COLUMNS / 32)

INLINE u32 weight_byte(Bytes at) { return LOAD_WEIGHTS(u8, at); }
INLINE u32 weight_short(Bytes at) { return LOAD_WEIGHTS(u16, at); }
INLINE u32 weight_word(Bytes at) { return weight_short(at) | weight_short(at + 2) << 16; }
INLINE uint2 weight_pair(Bytes at) { return LOAD_WEIGHTS(uint2, at); }
INLINE uint4 weight_quad(Bytes at) { return LOAD_WEIGHTS(uint4, at); }

INLINE u32 run_of(u32 piece, u32 side) { return piece / GAP * 2 * GAP + piece % GAP + side * GAP; }

#if QUANTIZED
// A weight is `scale * code + offset`, with unsigned codes, four to a word.
struct Run {
    Words codes;
    float scale, offset;
};

struct Piece {
    Run runs[2];
};

INLINE Words aligned(Bytes at) { return words_of(weight_quad(at)); }
INLINE float factor(Bytes at) { return widen(weight_short(at)); }

// 16 bytes at any address, cut from the words that hold them, less their first `dropped` bits.
// Only a copy has padding for a fifth word that holds none of them.
INLINE Words unaligned(Bytes at, u32 dropped = 0) {
    u32 skew = (u32)(u64)at & (BLOCK_BYTES % 2 == 0 ? 2 : 3), held[5];
    UNROLL for (u32 i = 0; i < 5; i++) {
        held[i] = LOAD_WEIGHTS(u32, at - skew + (i < 4 || STAGES > 0 ? 4 * i : 12 + (skew + 3) / 4 * 4));
    }
    Words words;
    UNROLL for (u32 i = 0; i < 4; i++) words.at[i] = funnel(held[i], held[i + 1], 8 * skew + dropped);
    return words;
}

// In every byte, the `width` bits from bit `from` on, moved to bit `to`.
INLINE Words field(Words words, u32 from, u32 width, u32 to) {
    u32 mask = (((1u << width) - 1) << to) * 0x01010101u;
    UNROLL for (u32 i = 0; i < 4; i++) {
        words.at[i] = (from >= to ? words.at[i] >> (from - to) : words.at[i] << (to - from)) & mask;
    }
    return words;
}

// Towards the lowest bit.
INLINE Words rotated(Words words, u32 bits) {
    UNROLL for (u32 i = 0; i < 4; i++) words.at[i] = funnel(words.at[i], words.at[i], bits);
    return words;
}

INLINE Words join(Words low, Words high) {
    UNROLL for (u32 i = 0; i < 4; i++) low.at[i] |= high.at[i];
    return low;
}

// `by * byte index of word`, exactly if `by` is a half. A float of 2^23 holds an integer in its low bits,
// which is quicker than a conversion.
INLINE float times_byte(float by, u32 word, u32 index) {
    return fma(by, float_of(pick_bytes(word, 0x4b000000u, 0x7440u + index)), by * -8388608.0f);
}

INLINE Run with_offset(Words codes, float scale, float offset) {
    Run run = {codes, scale, offset};
    return run;
}

INLINE Run centred(Words codes, float scale, float zero) { return with_offset(codes, scale, scale * -zero); }

// Replaces each byte, which is below 16, with its entry in `table`.
INLINE Words looked_up(Words indices, uint4 table) {
    UNROLL for (u32 i = 0; i < 4; i++) {
        u32 index = indices.at[i], pairs = (index | index >> 4) & 0x00770077u, selector = pairs | pairs >> 8;
        u32 upper = (index >> 3 & 0x01010101u) * 255;
        indices.at[i] = (pick_bytes(table.x, table.y, selector) & ~upper) |
                        (pick_bytes(table.z, table.w, selector) & upper);
    }
    return indices;
}

// The entries in `table` of the lower or the upper nibbles of `packed`. Nibbles are selectors as they stand, so both
// sides share all but the last step.
INLINE Words nibbles_looked_up(Words packed, u32 side, uint4 table) {
    UNROLL for (u32 i = 0; i < 4; i++) {
        u32 places = packed.at[i] & 0x77777777u, halves = (packed.at[i] >> 1 & 0x44444444u) | 0x32103210u, entries[2];
        UNROLL for (u32 j = 0; j < 2; j++) {
            u32 lower = pick_bytes(table.x, table.y, places >> 16 * j);
            entries[j] = pick_bytes(lower, pick_bytes(table.z, table.w, places >> 16 * j), halves >> 16 * j);
        }
        packed.at[i] = pick_bytes(entries[0], entries[1], 0x6420u + 0x1111u * side);
    }
    return packed;
}

// The sixteen levels of the IQ4 formats, plus 128.
INLINE Words levels(Words packed, u32 side) {
    return nibbles_looked_up(packed, side, quad_of(0x3f2d1801u, 0x766a5d4fu, 0xa6998d81u, 0xf1d9c5b5u));
}

// Twice the FP4 values of the lower or the upper nibbles of `packed`, plus 12. The top bit of each is its sign.
INLINE Words fp4_codes(Words packed, u32 side) {
    UNROLL for (u32 i = 0; i < 4; i++) {
        u32 codes[2];
        UNROLL for (u32 j = 0; j < 2; j++) {
            u32 nibbles = packed.at[i] >> 16 * j, positive = pick_or_zero(0x03020100u, 0x0c080604u, nibbles);
            codes[j] = 0x0c0c0c0cu + positive - pick_or_zero(0x03020100u, 0x0c080604u, nibbles ^ 0x8888u);
        }
        packed.at[i] = pick_bytes(codes[0], codes[1], 0x6420u + 0x1111u * side);
    }
    return packed;
}

// Puts bit j of `flags` at bit `to` of byte j. The product spreads a nibble over four bytes.
INLINE Words with_flags(Words codes, u32 flags, u32 to) {
    UNROLL for (u32 i = 0; i < 4; i++) codes.at[i] |= ((flags >> 4 * i & 15) * 0x00204081u & 0x01010101u) << to;
    return codes;
}

#if HAS_BOOK
// The tables of codes are those of format/grids.rs: for each level its code, then that of its negative.

// Two runs of seven signs, each completed by the one that makes its negatives even.
INLINE u32 with_eighths(u32 first, u32 second) {
    u32 signs = (first & 127) | (second & 127) << 8, parity = signs;
    UNROLL for (u32 distance = 4; distance > 0; distance /= 2) parity ^= parity << distance;
    return signs | (parity & 0x8080u);
}

INLINE Run iq2_run(Bytes block, u32 first, u32 second, u32 signs, u32 scale) {
    Words entries = {{BOOK[first], BOOK[first] >> 4, BOOK[second], BOOK[second] >> 4}};
    Words codes = looked_up(with_flags(field(entries, 0, 4, 0), signs, 3), quad_of(0x00564433u, 0, 0x00001223u, 0));
    return centred(codes, factor(block) * fma((float)(scale & 15), 0.25f, 0.125f), 43.0f);
}

// The entries for the four bytes of `low`, each with its bit of `ninths` on top.
INLINE Words iq3_levels(u32 low, u32 ninths) {
    Words entries;
    UNROLL for (u32 i = 0; i < 4; i++) entries.at[i] = BOOK[(low >> 8 * i & 255) | (ninths >> i & 1) << 8];
    return entries;
}
#endif

// One side of piece `piece` of `block`. The two sides repeat loads, which the compiler merges.
INLINE Run read_run(Bytes block, u32 piece, u32 side) {
#if FORMAT == Q4_0
    // A factor, then 32 nibbles.
    return centred(field(unaligned(block + 2), 4 * side, 4, 0), factor(block), 8.0f);
#elif FORMAT == Q5_0
    // A factor, a word of fifth bits, then 32 nibbles.
    Words low = field(unaligned(block + 6), 4 * side, 4, 0);
    return centred(with_flags(low, weight_short(block + 2 + 2 * side), 4), factor(block), 16.0f);
#elif FORMAT == Q4_1
    // A factor, an offset, then 32 nibbles.
    return with_offset(field(unaligned(block + 4), 4 * side, 4, 0), factor(block), factor(block + 2));
#elif FORMAT == Q5_1
    // A factor, an offset, a word of fifth bits, then 32 nibbles.
    Words low = field(unaligned(block + 8), 4 * side, 4, 0);
    return with_offset(with_flags(low, weight_short(block + 4 + 2 * side), 4), factor(block), factor(block + 2));
#elif FORMAT == Q2_0
    // A factor, then 64 2-bit codes in their order.
    u32 packed = weight_word(block + 2 + 8 * piece + 4 * side);
    Words codes;
    UNROLL for (u32 i = 0; i < 4; i++) {
        u32 pairs = (packed >> 8 * i & 255) * 0x1001u;
        codes.at[i] = (pairs | pairs << 6) & 0x03030303u;
    }
    return centred(codes, factor(block), 1.0f);
#elif FORMAT == MXFP4
    // The exponent of an FP32 scale, then 32 nibbles.
    Words codes = fp4_codes(unaligned(block + 1), side);
    return centred(codes, float_of(weight_byte(block) << 23) * 0.5f, 12.0f);
#elif FORMAT == IQ2_XXS
    // A factor, then for each piece: four indices, and a word of 28 signs and a 4-bit scale.
    u32 indices = weight_short(block + 2 + 8 * piece + 2 * side), rest = weight_word(block + 6 + 8 * piece);
    u32 signs = with_eighths(rest >> 14 * side, rest >> (14 * side + 7));
    return iq2_run(block, indices & 255, indices >> 8, signs, rest >> 28);
#elif FORMAT == IQ2_XS
    // A factor, 32 shorts of a 9-bit index and seven signs each, then sixteen 4-bit scales.
    u32 shorts = weight_word(block + 2 + 8 * piece + 4 * side), scale = weight_byte(block + 66 + piece) >> 4 * side;
    return iq2_run(block, shorts & 511, shorts >> 16 & 511, with_eighths(shorts >> 9, shorts >> 25), scale);
#elif FORMAT == IQ2_S
    // A factor, the low bytes of 32 indices, 256 signs, the indices' upper two bits, then sixteen 4-bit scales.
    u32 low = weight_short(block + 2 + 4 * piece + 2 * side), high = weight_byte(block + 66 + piece) >> 4 * side;
    u32 signs = weight_short(block + 34 + 4 * piece + 2 * side), scale = weight_byte(block + 74 + piece) >> 4 * side;
    return iq2_run(block, (low & 255) | (high & 3) << 8, low >> 8 | (high & 12) << 6, signs, scale);
#elif FORMAT == IQ3_XXS
    // A factor, 64 indices, then for each piece a word of 28 signs and a 4-bit scale.
    u32 rest = weight_word(block + 66 + 4 * piece), signs = with_eighths(rest >> 14 * side, rest >> (14 * side + 7));
    Words indices = with_flags(iq3_levels(weight_word(block + 2 + 8 * piece + 4 * side), 0), signs, 3);
    Words codes = looked_up(indices, quad_of(0x2d292521u, 0x3e393531u, 0x1115191du, 0x0005090du));
    return centred(codes, factor(block) * ((float)(rest >> 28) + 0.5f), 31.0f);
#elif FORMAT == IQ3_S
    // A factor, the low bytes of 64 indices, their ninth bits, 256 signs, then eight 4-bit scales.
    u32 ninths = weight_byte(block + 66 + piece) >> 4 * side, signs = weight_short(block + 74 + 4 * piece + 2 * side);
    Words indices = with_flags(iq3_levels(weight_word(block + 2 + 8 * piece + 4 * side), ninths), signs, 3);
    Words codes = looked_up(indices, quad_of(0x0b0a0908u, 0x0f0e0d0cu, 0x04050607u, 0x00010203u));
    u32 scale = weight_byte(block + 106 + piece / 2) >> piece % 2 * 4 & 15;
    return centred(codes, factor(block) * (float)(2 + 4 * scale), 7.5f);
#elif FORMAT == Q8_0
    // A factor, then 32 signed bytes.
    Words codes = unaligned(block + 2 + 16 * side);
    UNROLL for (u32 i = 0; i < 4; i++) codes.at[i] ^= 0x80808080u;
    return centred(codes, factor(block), 128.0f);
#elif FORMAT == Q2_K
    // 16 bytes of a 4-bit scale and minimum each, two planes of 2-bit codes, two factors.
    u32 run = run_of(piece, side), packed = weight_byte(block + run);
    Words codes = field(unaligned(block + 16 + piece / 4 * 32 + piece % 2 * 16), run & 6, 2, 0);
    return with_offset(codes, factor(block + 80) * (float)(packed & 15), -factor(block + 82) * (float)(packed >> 4));
#elif FORMAT == Q3_K
    // A plane of third bits, two planes of 2-bit codes, sixteen 6-bit scales in 12 bytes, a factor.
    u32 run = run_of(piece, side);
    Words low = field(unaligned(block + 32 + piece / 4 * 32 + piece % 2 * 16), run & 6, 2, 0);
    Words thirds = field(unaligned(block + piece % 2 * 16), run / 2, 1, 2);
    u32 scale = (weight_byte(block + 96 + run % 8) >> run / 8 * 4 & 15) |
                (weight_byte(block + 104 + piece % 4) >> run / 4 * 2 & 3) << 4;
    return centred(join(low, thirds), factor(block + 108) * (float)((int)scale - 32), 4.0f);
#elif FORMAT == Q4_K || FORMAT == Q5_K
    // Two factors, eight 6-bit scales and eight 6-bit minimums, Q5_K's plane of fifth bits, four planes of nibbles.
    // The second run's codes lie `lift` bits higher, which saves a shift, and their scale makes up for it.
    u32 lift = (FORMAT == Q4_K ? 4 : 1) * side;
    Words head = aligned(block), codes = field(aligned(block + BLOCK_BYTES - 128 + 16 * piece), 4 * side, 4, lift);
#if FORMAT == Q5_K
    codes = join(codes, field(rotated(aligned(block + 16 + piece % 2 * 16), ((piece & 6) + 28) % 32), 4 + side, 1, 4 + side));
#endif
    // The two scales, then the two minimums, of this plane.
    u32 selector = (piece & 2) != 0 ? 0x7632u : 0x5410u;
    u32 early = pick_bytes(head.at[1], head.at[2], selector), late = pick_bytes(head.at[3], head.at[3] >> 4, selector);
    u32 sixes = piece < 4 ? early & 0x3f3f3f3fu : (late & 0x0f0f0f0fu) | (early >> 2 & 0x30303030u);
    return with_offset(codes, times_byte(widen(head.at[0]) * (1.0f / (float)(1u << lift)), sixes, side),
                       times_byte(-widen(head.at[0] >> 16), sixes, 2 + side));
#elif FORMAT == Q6_K
    // Four planes of nibbles, two planes of upper bit pairs, sixteen signed scales, a factor.
    Words low = field(unaligned(block + 16 * piece), 4 * side, 4, 0);
    Words high = field(unaligned(block + 128 + piece / 4 * 32 + piece % 2 * 16, piece & 2), 4 * side, 2, 4);
    float raised = float_of(weight_byte(block + 192 + run_of(piece, side)) ^ 0x4b000080u);
    float scale = factor(block + 208) * (raised - 8388736.0f);
    return centred(join(low, high), scale, 32.0f);
#elif FORMAT == IQ4_NL
    // A factor, then 32 nibbles that index the levels.
    return centred(levels(unaligned(block + 2), side), factor(block), 128.0f);
#elif FORMAT == IQ4_XS
    // A factor, the upper 2 bits and the lower 4 bits of eight scales, then eight groups as in IQ4_NL.
    u32 scale = (weight_byte(block + 4 + piece / 2) >> piece % 2 * 4 & 15) |
                (weight_short(block + 2) >> 2 * piece & 3) << 4;
    Words codes = levels(unaligned(block + 8 + 16 * piece), side);
    return centred(codes, factor(block) * (float)((int)scale - 32), 128.0f);
#endif
}

INLINE Piece read_piece(Bytes row, u32 piece) {
    Bytes block = row + piece / (BLOCK_LEN / 32) * BLOCK_BYTES;
    Piece both = {{read_run(block, piece % (BLOCK_LEN / 32), 0), read_run(block, piece % (BLOCK_LEN / 32), 1)}};
    return both;
}

// The inverse of `run_of`.
INLINE u32 piece_of(u32 run) { return run / (2 * GAP) * GAP + run % GAP; }

// Adds a run's product with 8-bit inputs to `sum`. `raised` is the codes' dot product, which is below 2^22, added to the
// bits of ROUNDER. A scale has few enough bits for its product with ROUNDER to be exact.
INLINE float add_run(float sum, Run run, int raised, float input_scale, float input_sum) {
    float product = fma(float_of((u32)raised), run.scale, run.scale * -ROUNDER);
    return fma(fma(run.offset, input_sum, product), input_scale, sum);
}

// Weights `4 * word` to `4 * word + 3` of a run.
INLINE Floats dequantize(Run run, u32 word) {
    Floats weights;
    UNROLL for (u32 i = 0; i < 4; i++) {
        weights.at[i] = fma(run.scale, times_byte(1.0f, run.codes.at[word], i), run.offset);
    }
    return weights;
}
#else
// Weights `4 * quad` to `4 * quad + 3` of a row.
INLINE Floats read_floats(Bytes row, u32 quad) {
#if FORMAT == F32
    return floats_of(weight_quad(row + 16 * quad));
#else
    uint2 pairs = weight_pair(row + 8 * quad);
#if FORMAT == F16
    Floats weights = {{widen(pairs.x), widen(pairs.x >> 16), widen(pairs.y), widen(pairs.y >> 16)}};
    return weights;
#else
    return floats_of(quad_of(pairs.x << 16, pairs.x & 0xffff0000u, pairs.y << 16, pairs.y & 0xffff0000u));
#endif
#endif
}
#endif
