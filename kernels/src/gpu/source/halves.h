// CUDA only. What the products in halves share.

// Keeps the scales of small weights clear of the subnormal halves.
#define GAIN 64.0f

// A line of shared memory is 64 halves in eight chunks, permuted so that eight lines' chunks are in different banks.
INLINE u32 chunk_at(u32 line, u32 chunk) { return line * 8 + (chunk ^ (line & 7)); }

// A piece's two runs, as halves.
struct Halves {
    u32 at[16];
};

INLINE Halves read_halves(Bytes row, u32 index) {
    Halves halves;
    Piece piece = read_piece(row, index);
    UNROLL for (u32 side = 0; side < 2; side++) {
        Run run = piece.runs[side];
        u32 scale = narrow_pair(run.scale * GAIN, run.scale * GAIN);
        u32 offset = narrow_pair(run.offset * GAIN, run.offset * GAIN);
        UNROLL for (u32 i = 0; i < 8; i++) {
            // The half 0x6400 is 1024, and holds an integer in its low bits.
            u32 raised = pick_bytes(run.codes.at[i / 2], 0x64646464u, i % 2 == 0 ? 0x4140u : 0x4342u);
            halves.at[8 * side + i] = fma_pairs(fma_pairs(raised, 0x3c003c00u, 0xe400e400u), scale, offset);
        }
    }
    return halves;
}

// What a token's sums are to be multiplied by.
INLINE float token_scale(const Arguments& a, Tile tile, u32 token) {
    return *(const float*)(a.input + input_row(a, tile, token) * INPUT_QUADS + HALVES / 8) / GAIN;
}

// The products of two neighbouring rows: those from `row` on, or a gate and an up matrix's.
INLINE void deliver_pair(const Arguments& a, Tile tile, float* out, u32 row, float even, float odd) {
    if (THEN == THEN_STORE && !BIASED) {
        float by = float_of((u32)a.scale_bits);
        *(uint2*)(out + row) = pair_of(bits_of(even * by), bits_of(odd * by));
    } else {
        deliver(a, tile, out, row, even, odd);
        if (MATRICES == 1) deliver(a, tile, out, row + 1, odd, odd);
    }
}
