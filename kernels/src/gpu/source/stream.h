// How a team gets the ROWS rows of each of its STEPS steps.
//
// With STAGES, which needs Hopper, a team is one warp, and the copy engine keeps that many of its steps in shared
// memory. The first copies start while the kernel before still runs, so memory stays busy between kernels.
// Without, the team reads device memory.

// A step's rows of one matrix follow each other. Their copy starts and ends at multiples of 16 bytes.
#define PART_ROWS (ROWS / MATRICES)
#define PART_QUADS (PART_ROWS * ROW_BYTES / 16 + 3)
#define STAGE_QUADS (MATRICES * PART_QUADS)
// The block's shared memory: each warp's stages, then a barrier for each stage.
#define USED_QUADS (STAGES > 0 ? WARPS * STAGES * STAGE_QUADS + CEIL_DIV(WARPS * STAGES, 2) : 1)
// With the input it has at least LEAST_QUADS.
#define RING_QUADS (USED_QUADS + INPUT_QUADS < LEAST_QUADS ? LEAST_QUADS - INPUT_QUADS : USED_QUADS)

struct Stream {
    Tile tile;
    // The first row of the first step, and the rows from one step to the next.
    u32 first, stride;
    u32 member;
    SHARED uint4* ring;
};

// How many of a step's rows of each matrix exist.
INLINE u32 rows_in(CONSTANT Arguments& a, Stream stream, u32 step) {
    return smaller((u32)a.rows - smaller((stream.first + step * stream.stride) / MATRICES, (u32)a.rows), PART_ROWS);
}

INLINE Bytes step_row(CONSTANT Arguments& a, Stream stream, u32 step, u32 row) {
    return weight_row(a, stream.tile, stream.first + step * stream.stride + row);
}

#if STAGES > 0
INLINE u32 stage_of(Stream stream, u32 step) { return stream.member / 32 * STAGES + step % STAGES; }
INLINE uint4* part_of(Stream stream, u32 step, u32 matrix) {
    return stream.ring + stage_of(stream, step) * STAGE_QUADS + matrix * PART_QUADS;
}
INLINE u64* barrier_of(Stream stream, u32 step) {
    return (u64*)(stream.ring + WARPS * STAGES * STAGE_QUADS) + stage_of(stream, step);
}

// One lane calls this. A gate and an up matrix have the same skew.
INLINE void request_step(CONSTANT Arguments& a, Stream stream, u32 step) {
    u32 skew = skew_of(step_row(a, stream, step, 0));
    u32 bytes = (skew + larger(rows_in(a, stream, step), 1) * ROW_BYTES + 15) & ~15u;
    announce(barrier_of(stream, step), MATRICES * bytes);
    UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
        Bytes from = step_row(a, stream, step, matrix) - skew;
        copy_bulk(part_of(stream, step, matrix), from, bytes, barrier_of(stream, step));
    }
}

INLINE void open_stream(CONSTANT Arguments& a, Stream stream) {
    if (stream.member % 32 == 0) {
        UNROLL for (u32 step = 0; step < STAGES; step++) open_barrier(barrier_of(stream, step));
        UNROLL for (u32 step = 0; step < STAGES; step++) request_step(a, stream, step);
    }
    __syncwarp();
}

// Rows past the end of the matrix hold anything, and their sums are never used.
INLINE Sums multiply_step(CONSTANT Arguments& a, Stream stream, u32 step, THREAD Operands& operands) {
    u32 skew = skew_of(step_row(a, stream, step, 0));
    UNROLL for (u32 row = 0; row < ROWS; row++) {
        operands.rows[row] = (Bytes)part_of(stream, step, row % MATRICES) + skew + row / MATRICES * ROW_BYTES;
    }
    await_phase(barrier_of(stream, step), step / STAGES);
    Sums sums = dot_share(operands, stream.member % 32);
    __syncwarp();
    if (stream.member % 32 == 0 && step + STAGES < STEPS) request_step(a, stream, step + STAGES);
    return sums;
}
#else
INLINE void prefetch_step(CONSTANT Arguments& a, Stream stream, u32 step) {
    if (stream.member % LANES >= 32) return;
    UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
        prefetch(step_row(a, stream, step, matrix), rows_in(a, stream, step) * ROW_BYTES, stream.member % 32);
    }
}

// Asks the second-level cache for the first step. More than that would evict itself before it is used.
INLINE void open_stream(CONSTANT Arguments& a, Stream stream) { prefetch_step(a, stream, 0); }

// Several tokens leave no registers for loads in flight, so their next step is asked for too.
INLINE Sums multiply_step(CONSTANT Arguments& a, Stream stream, u32 step, THREAD Operands& operands) {
    if (TOKENS > 1 && step + 1 < STEPS) prefetch_step(a, stream, step + 1);
    UNROLL for (u32 row = 0; row < ROWS; row++) operands.rows[row] = step_row(a, stream, step, row);
    return dot_share(operands, stream.member % LANES);
}
#endif
