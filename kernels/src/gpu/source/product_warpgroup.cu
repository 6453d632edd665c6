// Hopper only. 128 tokens times 128 rows on the tensor cores, in halves with FP32 sums, 128 columns at a time.
// The weights are the left matrix, and never pass through shared memory as halves: a lane unpacks a piece of two rows
// into the registers that `wgmma` reads, and FORM_WOVEN has the inputs in the order that this gives the columns.

static_assert(STAGES == 1, "weights are read from shared memory");

#define STEPS_IN_ALL (HALVES / 128)
// A warp copies a segment of its 16 rows at a time: whole blocks, from and to multiples of 16 bytes.
#define SEGMENT_STEPS CEIL_DIV(BLOCK_LEN, 128)
#define SEGMENT_BYTES (SEGMENT_STEPS * 128 / BLOCK_LEN * BLOCK_BYTES)
#define IS_ALIGNED (SEGMENT_BYTES % 16 == 0 && ROW_BYTES % 16 == 0)
#define SEGMENT_QUADS CEIL_DIV(SEGMENT_BYTES + (IS_ALIGNED ? 0 : 15), 16)
// An odd length puts the lines in different banks.
#define LINE_QUADS (SEGMENT_QUADS | 1)

#define EIGHT(i) \
    "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
    "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])

// Four warps start on sums (64 x 64) += left (64 x 16) * right (16 x 64). `right` points into the first of 64 lines
// that `chunk_at` has permuted, which is the instruction's 128-byte swizzle: eight lines are 1,024 bytes apart.
INLINE void start_product(float* sums, uint4 left, const uint4* right) {
    u64 descriptor = shared_address(right) / 16 % 16384 | 1ull << 16 | 64ull << 32 | 1ull << 62;
    asm volatile("{ .reg .pred adds; setp.eq.u32 adds, 0, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, "
                 "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, adds, 1, 1, 0; }"
                 : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)
                 : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(descriptor));
}

// Keeps the compiler from moving the uses of `sums` past here.
INLINE void pin(float* sums) { asm volatile("" : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24) : : "memory"); }

// What a block keeps in shared memory.
struct Stages {
    // Two panels of 64 columns each.
    uint4 inputs[2][2048];
    uint4 lines[128 * LINE_QUADS + 1];
    // Where each line's row starts. Line 8h + g of a warp has row 2g + h, so that a lane gets neighbours.
    Bytes rows[128];
    // For each token.
    const uint4* sources[128];
    float* targets[128];
    float scales[128];
};


INLINE void fetch_weights(Stages& stages, u32 segment) {
    u32 lane = THREAD_ID % 32, first_line = THREAD_ID / 32 * 16, start = segment * SEGMENT_BYTES;
    UNROLL for (u32 first = 0; first < 16 * SEGMENT_QUADS; first += 32) {
        u32 line = first_line + (first + lane) / SEGMENT_QUADS, quad = (first + lane) % SEGMENT_QUADS;
        if (first + lane >= 16 * SEGMENT_QUADS) continue;
        Bytes from = stages.rows[line] + start;
        u32 skew = skew_of(from, SEGMENT_BYTES);
        bool exists = start + 16 * quad < ROW_BYTES + skew;
        if (exists) copy_async(stages.lines + line * LINE_QUADS + quad, from - skew + 16 * quad);
    }
    u32 ahead = start + 2 * SEGMENT_BYTES + lane / 16 * 112;
    if (ahead < ROW_BYTES) prefetch_line(stages.rows[first_line + lane % 16] + ahead);
}

template <u32 HALF_TILES> INLINE void fetch_inputs(Stages& stages, u32 step) {
    u32 chunk = THREAD_ID % 16, token = THREAD_ID / 16;
    uint4* to = stages.inputs[step % 2] + chunk / 8 * 1024 + chunk_at(token, chunk % 8);
    UNROLL for (u32 i = 0; i < 4 * HALF_TILES; i++) {
        copy_async(to + 128 * i, (Bytes)(stages.sources[token + 16 * i] + (16 * step + chunk)));
    }
}

// For the tile's first 64 tokens, or for all.
template <u32 HALF_TILES> INLINE void multiply(const Arguments& a, Tile tile, Stages& stages) {
    u32 group = THREAD_ID % 32 / 4, part = THREAD_ID % 4;
    float sums[HALF_TILES][32] = {};
    fetch_weights(stages, 0);
    fetch_inputs<HALF_TILES>(stages, 0);
    ROLLED for (u32 step = 0; step < STEPS_IN_ALL; step++) {
        asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
        block_barrier();
        bool is_last = step + 1 == STEPS_IN_ALL;
        if (!is_last) fetch_inputs<HALF_TILES>(stages, step + 1);
        // A piece past the end of a row repeats the last one, and meets zeros.
        u32 segment = step / SEGMENT_STEPS, piece = smaller(4 * step + part, PIECES - 1) % (4 * SEGMENT_STEPS);
        Halves rows[2];
        UNROLL for (u32 h = 0; h < 2; h++) {
            u32 line = THREAD_ID / 32 * 16 + 8 * h + group;
            u32 skew = skew_of(stages.rows[line] + segment * SEGMENT_BYTES, SEGMENT_BYTES);
            rows[h] = read_halves((Bytes)(stages.lines + line * LINE_QUADS) + skew, piece);
        }
        __syncwarp();
        if (!is_last && (step + 1) % SEGMENT_STEPS == 0) fetch_weights(stages, segment + 1);

        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL for (u32 k = 0; k < 16; k += 2) {
            uint4 left = quad_of(rows[0].at[k], rows[1].at[k], rows[0].at[k + 1], rows[1].at[k + 1]);
            UNROLL for (u32 n = 0; n < HALF_TILES; n++) {
                start_product(sums[n], left, stages.inputs[step % 2] + k / 8 * 1024 + n * 512 + k % 8);
            }
        }
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
        UNROLL for (u32 n = 0; n < HALF_TILES; n++) pin(sums[n]);
    }

    u32 row = (BLOCK_ID.y * 128 + THREAD_ID / 32 * 16 + 2 * group) / MATRICES;
    UNROLL for (u32 i = 0; i < 16 * HALF_TILES; i++) {
        u32 token = i / 2 * 8 + 2 * part + i % 2;
        if (token >= tile.count || row >= a.rows) continue;
        const float* own = sums[i / 16] + i % 16 / 2 * 4 + i % 2;
        float scale = stages.scales[token];
        float* out = stages.targets[token];
        __builtin_assume(__isGlobal(out));
        deliver_pair(a, tile, out, row, own[0] * scale, own[2] * scale);
    }
}

KERNEL {
    __shared__ __align__(1024) Stages stages;
    await_inputs();
    admit_next();
    Tile tile = tile_at(a, BLOCK_ID.x);
    if (THREAD_ID < 128) {
        u32 row = THREAD_ID / 16 * 16 + THREAD_ID % 8 * 2 + THREAD_ID / 8 % 2;
        stages.rows[THREAD_ID] = weight_row(a, tile, BLOCK_ID.y * 128 + row);
        stages.sources[THREAD_ID] = a.input + input_row(a, tile, THREAD_ID) * INPUT_QUADS;
        stages.targets[THREAD_ID] = a.output + output_row(a, tile, THREAD_ID) * a.output_stride;
        stages.scales[THREAD_ID] = token_scale(a, tile, THREAD_ID);
    }
    block_barrier();
    if (TILES == TILES_LISTED && tile.count <= 64) {
        multiply<1>(a, tile, stages);
    } else {
        multiply<2>(a, tile, stages);
    }
}
