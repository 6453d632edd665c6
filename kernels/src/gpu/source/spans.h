// CUDA only. A running softmax on the tensor cores, for 16 rows of queries and SPAN positions at a time. The cache holds
// halves, and HEAD_SIZE is 64, 128 or 256. A lane has two rows, eight apart, and two of every eight columns.

#define SPAN (4096 / HEAD_SIZE)
#define CHUNKS (HEAD_SIZE / 8)
#define LOG2_E 1.44269504f

// Chunks of eight halves are permuted, so that those of eight positions are in different banks.
INLINE u32 chunk_at(u32 line, u32 chunk) { return line * CHUNKS + (chunk ^ (line & 7)); }

// Starts copying a span's keys, and after them its values. Positions past the last repeat it.
INLINE void fetch_span(SHARED uint4* to, DEVICE u8* rows, u32 start, u32 last, u32 member) {
    UNROLL for (u32 i = 0; i < 512; i += THREADS) {
        u32 line = (i + member) / CHUNKS, chunk = member % CHUNKS;
        u32 position = smaller(start + line, last);
        copy_async(to + chunk_at(line, chunk), key_row(rows, position).elements + 16 * chunk);
        copy_async(to + 512 + chunk_at(line, chunk), value_row(rows, position).elements + 16 * chunk);
    }
}

struct Softmax {
    u32 queries[CHUNKS][2];
    // The span in hand. Scores are powers of two.
    float scores[SPAN / 8][4];
    float sums[CHUNKS][4], largest[2], totals[2];
};

INLINE void clear(Softmax& rows) {
    UNROLL for (u32 i = 0; i < CHUNKS * 4; i++) rows.sums[i / 4][i % 4] = 0.0f;
    UNROLL for (u32 t = 0; t < 2; t++) rows.largest[t] = LOWEST, rows.totals[t] = 0.0f;
}

INLINE void score_span(Softmax& rows, const uint4* span, u32 lane) {
    UNROLL for (u32 n = 0; n < SPAN / 8; n++) {
        UNROLL for (u32 i = 0; i < 4; i++) rows.scores[n][i] = 0.0f;
        UNROLL for (u32 k = 0; k < CHUNKS; k += 4) {
            uint4 keys = load_matrices(span + chunk_at(8 * n + lane % 8, k + lane / 8));
            const u32(*four)[2] = rows.queries + k;
            multiply_matrices(rows.scores[n], quad_of(four[0][0], four[0][1], four[1][0], four[1][1]), keys.x, keys.y);
            multiply_matrices(rows.scores[n], quad_of(four[2][0], four[2][1], four[3][0], four[3][1]), keys.z, keys.w);
        }
    }
    UNROLL for (u32 i = 0; i < SPAN / 2; i++) rows.scores[i / 4][i % 4] *= ATTENTION_SCALE * LOG2_E;
}

// Where in its span a lane's score `i` is. Its row is the second if `i / 2` is odd.
INLINE u32 position_of(u32 i, u32 lane) { return i / 4 * 8 + lane % 4 * 2 + i % 2; }

// What a row sums before it has seen any position is wiped out when it does.
INLINE void add_span(Softmax& rows, const uint4* span, u32 lane) {
    u32 weights[SPAN / 8][2];
    UNROLL for (u32 t = 0; t < 2; t++) {
        float next = rows.largest[t];
        UNROLL for (u32 n = 0; n < SPAN / 8; n++) next = fmax(next, fmax(rows.scores[n][2 * t], rows.scores[n][2 * t + 1]));
        UNROLL for (u32 mask = 1; mask < 4; mask *= 2) next = fmax(next, exchange(next, mask));
        float kept = quick_exp2(rows.largest[t] - next);
        rows.largest[t] = next, rows.totals[t] *= kept;
        UNROLL for (u32 n = 0; n < CHUNKS; n++) rows.sums[n][2 * t] *= kept, rows.sums[n][2 * t + 1] *= kept;
        UNROLL for (u32 n = 0; n < SPAN / 8; n++) {
            float even = quick_exp2(rows.scores[n][2 * t] - next), odd = quick_exp2(rows.scores[n][2 * t + 1] - next);
            rows.totals[t] += even + odd, weights[n][t] = narrow_pair(even, odd);
        }
    }
    UNROLL for (u32 k = 0; k < SPAN / 8; k += 2) {
        uint4 left = quad_of(weights[k][0], weights[k][1], weights[k + 1][0], weights[k + 1][1]);
        UNROLL for (u32 n = 0; n < CHUNKS; n += 2) {
            uint4 values = load_matrices_transposed(span + 512 + chunk_at(8 * k + lane % 16, n + lane / 16));
            multiply_matrices(rows.sums[n], left, values.x, values.y);
            multiply_matrices(rows.sums[n + 1], left, values.z, values.w);
        }
    }
}

// The sum of the weights of a lane's row `t`.
INLINE float total_of(const Softmax& rows, u32 t) {
    float total = rows.totals[t];
    UNROLL for (u32 mask = 1; mask < 4; mask *= 2) total += exchange(total, mask);
    return total;
}
