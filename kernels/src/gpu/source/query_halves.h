// CUDA only. Eight dimensions of a rotated query as halves, from `8 * quad` on. A head's lanes are neighbours, and call
// this together.
INLINE uint4 query_halves(const Arguments& a, Token token, u32 index, u32 quad) {
    Head head = open_query(a, token.row, index, quad, HEAD_SIZE / 8);
    u32 pairs[4];
    UNROLL for (u32 i = 0; i < 4; i++) {
        pairs[i] = narrow_pair(rotated(head, 8 * quad + 2 * i), rotated(head, 8 * quad + 2 * i + 1));
    }
    return quad_of(pairs[0], pairs[1], pairs[2], pairs[3]);
}
