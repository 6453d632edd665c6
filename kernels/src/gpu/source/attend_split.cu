// A block takes RUN positions, one for each thread, for BLOCK_HEADS heads that share their keys. merge.cu joins the
// runs. With STORE, each sequence has one token, and two more warps first store its key and value; blocks that share a
// KV head then store the same bytes.

#define RUN_WARPS (RUN / 32)
#define PER_QUAD (16 / KV_BYTES)

KERNEL {
    SHARED_ARRAY(uint4, query_quads, BLOCK_HEADS * HEAD_SIZE / 4);
    SHARED_ARRAY(uint4, weights, RUN);
    SHARED_ARRAY(float, parts, BLOCK_HEADS * RUN_WARPS * PART);
    u32 member = THREAD_ID, lane = member % 32, warp = member / 32;
    u32 first_head = BLOCK_ID.x * BLOCK_HEADS, kv_head = first_head / GROUP;
    if (!STORE) admit_next(), await_inputs();
    // The token was final when the kernel before admitted this one. Idle blocks make room for the others at once.
    Token token = token_at(a, BLOCK_ID.z);
    u32 last = token.position, start = (earliest(last) / RUN + BLOCK_ID.y) * RUN;
    if (start > last) return;
    // A warp's positions lie in one page. Those outside the window read its nearest one's rows, and weigh nothing.
    u32 first = start + 32 * warp;
    DEVICE u8* rows = paged_head(a, token, kv_head, nearest(token, first));
    if (STORE && warp < RUN_WARPS && first % PAGE == 0 && first <= last && first_head % GROUP == 0) {
        prefetch(rows, HEAD_BYTES, lane);
        if (QUERY_NORM > 0 && first == 0) {
            prefetch((Bytes)a.query_norm, 4 * QUERY_NORM, lane);
            prefetch((Bytes)a.key_norm, 4 * KEY_NORM, lane);
        }
    }
    // The next kernels are admitted early, so that the output projection's weights arrive while attention runs.
    if (STORE) admit_next(), await_inputs();

    if (warp < BLOCK_HEADS) {
        Head head = open_query(a, token.row, first_head + warp, lane, 32);
        UNROLL for (u32 i = 0; i < HEAD_SIZE; i += 32) {
            if (i + lane >= HEAD_SIZE) continue;
            ((SHARED float*)query_quads)[warp * HEAD_SIZE + i + lane] = rotated(head, i + lane);
        }
    }
    if (STORE && warp == RUN_WARPS && last - start < RUN) store_key(a, token, kv_head, rows, lane);
    if (STORE && warp == RUN_WARPS + 1 && last - start < RUN) store_value(a, token, kv_head, rows, lane);
    block_barrier();

    // Each warp has a softmax of its own.
    if (warp < RUN_WARPS) {
        Row key = key_row(rows, nearest(token, start + member));
        bool is_seen = sees(a, token.row, last, start + member);
        float scores[4] = {0.0f, 0.0f, 0.0f, 0.0f};
        UNROLL for (u32 quad = 0; quad < HEAD_SIZE / PER_QUAD; quad++) {
            Words words = words_of(((DEVICE const uint4*)key.elements)[quad]);
            float scale = scale_of(key, quad * PER_QUAD);
            UNROLL for (u32 i = 0; i < PER_QUAD; i++) {
                float element = unpacked(words.at[i * KV_BYTES / 4], i % (4 / KV_BYTES), scale);
                UNROLL for (u32 head = 0; head < BLOCK_HEADS; head++) {
                    Floats query = floats_of(query_quads[(head * HEAD_SIZE + quad * PER_QUAD + i) / 4]);
                    scores[head] = fma(query.at[i % 4], element, scores[head]);
                }
            }
        }
        UNROLL for (u32 head = 0; head < BLOCK_HEADS; head++) {
            float score = is_seen ? scores[head] * ATTENTION_SCALE : LOWEST, largest = warp_max(score);
            scores[head] = is_seen ? exp(score - largest) : 0.0f;
            float total = warp_sum(scores[head]);
            SHARED float* part = parts + (head * RUN_WARPS + warp) * PART;
            if (lane == 0) part[VALUE_SIZE] = largest, part[VALUE_SIZE + 1] = total;
        }
        weights[member] = quad_of(bits_of(scores[0]), bits_of(scores[1]), bits_of(scores[2]), bits_of(scores[3]));
    }
    block_barrier();

    // A lane takes two dimensions of its warp's 32 values.
    for (u32 i = 2 * lane; i < VALUE_SIZE && warp < RUN_WARPS; i += 64) {
        // With KV_Q8, the second word is the scale.
        uint2 pairs[32];
        UNROLL for (u32 step = 0; step < 32; step++) {
            Row value = value_row(rows, nearest(token, first + step));
            Bytes at = value.elements + i * KV_BYTES;
#if KV_Q8
            pairs[step] = pair_of(*(DEVICE const u16*)at, value.scales[i / 32]);
#elif KV_F16
            pairs[step] = pair_of(*(DEVICE const u32*)at, 0);
#else
            pairs[step] = *(DEVICE const uint2*)at;
#endif
        }
        float even[4] = {0.0f, 0.0f, 0.0f, 0.0f}, odd[4] = {0.0f, 0.0f, 0.0f, 0.0f};
        UNROLL for (u32 step = 0; step < 32; step++) {
            float x = unpacked(pairs[step].x, 0, widen(pairs[step].y));
            float y = KV_BYTES == 4 ? float_of(pairs[step].y) : unpacked(pairs[step].x, 1, widen(pairs[step].y));
            Floats weight = floats_of(weights[32 * warp + step]);
            UNROLL for (u32 head = 0; head < BLOCK_HEADS; head++) {
                even[head] = fma(weight.at[head], x, even[head]), odd[head] = fma(weight.at[head], y, odd[head]);
            }
        }
        UNROLL for (u32 head = 0; head < BLOCK_HEADS; head++) {
            SHARED float* part = parts + (head * RUN_WARPS + warp) * PART;
            part[i] = even[head], part[i + 1] = odd[head];
        }
    }
    block_barrier();

    if (warp < BLOCK_HEADS) {
        SHARED const float* part = parts + warp * RUN_WARPS * PART;
        float largest = LOWEST, scales[RUN_WARPS];
        UNROLL for (u32 w = 0; w < RUN_WARPS; w++) largest = fmax(largest, part[w * PART + VALUE_SIZE]);
        UNROLL for (u32 w = 0; w < RUN_WARPS; w++) scales[w] = exp(part[w * PART + VALUE_SIZE] - largest);
        DEVICE float* out = parts_of(a, BLOCK_ID.z, first_head + warp) + BLOCK_ID.y * PART;
        for (u32 i = lane; i < PART; i += 32) {
            float sum = 0.0f;
            UNROLL for (u32 w = 0; w < RUN_WARPS; w++) sum = fma(part[w * PART + i], scales[w], sum);
            out[i] = i == VALUE_SIZE ? largest : sum;
        }
    }
}
