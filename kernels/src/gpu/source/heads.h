// What the attention kernels share: the norm and rotation of a head, and the KV cache.
// A page holds one layer after another, and a layer one KV head after another. A head has a row for each of PAGE keys,
// then one for each value. With KV_Q8 the rows' scales follow, in the same order.
// With LATENT a value is the start of its key and has no row, and the rotated part of a head comes last.

#define QUERY_WIDTH (HEADS * QUERY_STEP)
#define OUTPUT_WIDTH (HEADS * VALUE_SIZE)
#define ROPE_START (LATENT ? VALUE_SIZE : 0)
#define PAGE_ROWS (LATENT ? PAGE : 2 * PAGE)
#define KV_WIDTH (KV_HEADS * HEAD_SIZE)
#define GROUP (HEADS / KV_HEADS)
#define ATTENTION_SCALE float_of(SCALE_BITS)
#define KV_BYTES (KV_Q8 ? 1 : KV_F16 ? 2 : 4)
#define KV_ROW_BYTES (HEAD_SIZE * KV_BYTES)
#define ROW_SCALES (KV_Q8 ? HEAD_SIZE / 32 : 0)
#define HEAD_BYTES (PAGE_ROWS * (KV_ROW_BYTES + 2 * ROW_SCALES))
// A run's part of a head: its weighted values, its largest score and the sum of its weights.
#define PART (VALUE_SIZE + 2)

struct Token {
    // In `qkv` and `cos_sin`.
    u32 row;
    u32 position;
    // Where in `pages` those of its sequence start. Those that a window has passed are not there.
    u32 first_page;
    u32 first_window_page;
};

struct Page {
    DEVICE u8* bytes;
};

struct Arguments {
    DEVICE const float* qkv;
    // For each row, the cosine of each rotated pair and then the sine of each.
    DEVICE const float* cos_sin;
    // Those to work on. These two are volatile because a kernel may read them before `await_inputs`, when a cache could
    // hold the last step's.
    DEVICE const volatile Token* tokens;
    DEVICE const volatile Page* pages;
    DEVICE const float* query_norm;
    DEVICE const float* key_norm;
    DEVICE const float* sinks;
    // With SELECTED_BLOCK, a number for each row and page, whose bits say which blocks of that many positions are seen.
    DEVICE float* selection;
    DEVICE float* parts;
    DEVICE float* output;
    // The layer's place in a page, the number of `tokens`, and the runs of each that `parts` has room for.
    u64 layer_offset, count, runs, selection_stride;
};

INLINE Token token_at(CONSTANT Arguments& a, u32 index) {
    u32 first_page = WINDOW > 0 ? a.tokens[index].first_window_page : a.tokens[index].first_page;
    Token token = {a.tokens[index].row, a.tokens[index].position, first_page, 0};
    return token;
}

// The first position in the window of a token at `last`.
INLINE u32 earliest(u32 last) { return WINDOW > 0 ? last + 1 - smaller(last + 1, WINDOW) : 0; }

// The position in a token's window that is nearest to `position`.
INLINE u32 nearest(Token token, u32 position) {
    return larger(smaller(position, token.position), earliest(token.position));
}

INLINE bool sees(CONSTANT Arguments& a, u32 row, u32 last, u32 position) {
    if (position > last || position < earliest(last)) return false;
    if (SELECTED_BLOCK == 0) return true;
    u32 blocks = (u32)a.selection[row * a.selection_stride + position / PAGE];
    return (blocks >> position % PAGE / larger(SELECTED_BLOCK, 1) & 1) != 0;
}

struct Head {
    DEVICE const float* values;
    DEVICE const float* cos_sin;
    // Null if there is no norm.
    DEVICE const float* weights;
    float scale;
};

// Head `index` of the queries or the keys, which starts at `column`. They are normalized in runs of `length`.
// A team of `lanes` neighbouring lanes shares the sum.
INLINE Head open_head(CONSTANT Arguments& a, u64 row, u32 column, u32 index, DEVICE const float* norm, u32 length,
                      u32 lane, u32 lanes) {
    DEVICE const float* values = a.qkv + row * QKV_WIDTH + column;
    Head head = {values, a.cos_sin + row * 2 * PAIRS, nullptr, 1.0f};
    if (length > 0) {
        u32 within = index * HEAD_SIZE % larger(length, 1);
        DEVICE const float* run = values - within;
        float squares = 0.0f;
        for (u32 i = 0; i < length; i += lanes) {
            float value = i + lane < length ? run[i + lane] : 0.0f;
            squares = fma(value, value, squares);
        }
        for (u32 mask = lanes / 2; mask > 0; mask /= 2) squares += exchange(squares, mask);
        head.weights = norm + within, head.scale = norm_factor(squares, length);
    }
    return head;
}

INLINE Head open_query(CONSTANT Arguments& a, u32 row, u32 index, u32 lane, u32 lanes) {
    return open_head(a, row, index * QUERY_STEP, index, a.query_norm, QUERY_NORM, lane, lanes);
}

INLINE float normalized(Head head, u32 i) {
    return QUERY_NORM > 0 ? head.values[i] * head.scale * head.weights[i] : head.values[i];
}

INLINE float rotated(Head head, u32 i) {
    u32 place = i - ROPE_START;
    if (2 * PAIRS < HEAD_SIZE && place >= 2 * PAIRS) return normalized(head, i);
    bool second = ROPE_HALVES ? place >= PAIRS : place % 2 == 1;
    u32 pair = ROPE_HALVES ? (second ? place - PAIRS : place) : place / 2;
    u32 partner = ROPE_START + (ROPE_HALVES ? (second ? pair : pair + PAIRS) : place ^ 1);
    float turned = normalized(head, partner) * head.cos_sin[PAIRS + pair];
    return normalized(head, i) * head.cos_sin[pair] + (second ? turned : -turned);
}

// A KV head, in the page that holds `position` of a token's sequence.
INLINE DEVICE u8* paged_head(CONSTANT Arguments& a, Token token, u32 kv_head, u32 position) {
    return a.pages[token.first_page + position / PAGE].bytes + a.layer_offset + kv_head * HEAD_BYTES;
}

struct Row {
    DEVICE u8* elements;
    DEVICE u16* scales;
};

INLINE Row row_at(DEVICE u8* head, u32 index) {
    Row row = {head + index * KV_ROW_BYTES, (DEVICE u16*)(head + PAGE_ROWS * KV_ROW_BYTES) + index * ROW_SCALES};
    return row;
}

INLINE Row key_row(DEVICE u8* head, u32 position) { return row_at(head, position % PAGE); }
INLINE Row value_row(DEVICE u8* head, u32 position) { return row_at(head, PAGE_ROWS - PAGE + position % PAGE); }

// Of the group that holds dimension `i`.
INLINE float scale_of(Row row, u32 i) { return KV_Q8 ? widen(row.scales[i / 32]) : 1.0f; }

// Element `index` of a word of a row.
INLINE float unpacked(u32 word, u32 index, float scale) {
    if (KV_Q8) return (float)((int)((word >> 8 * index & 255) ^ 128) - 128) * scale;
    return KV_F16 ? widen(word >> 16 * index) : float_of(word);
}

INLINE float cached(Row row, u32 i) {
    return unpacked(((DEVICE const u32*)row.elements)[i * KV_BYTES / 4], i % (4 / KV_BYTES), scale_of(row, i));
}

// A warp stores 32 neighbouring dimensions, each lane its own.
INLINE void cache(Row row, u32 i, float value) {
#if KV_Q8
    // Comparing bits makes a NaN the largest, so that it reaches the scale.
    float largest = float_of(warp_largest(bits_of(value) & 0x7fffffffu));
    row.elements[i] = (u8)bits_of(value * (127.0f / fmax(largest, 1e-36f)) + ROUNDER);
    if (i % 32 == 0) row.scales[i / 32] = (u16)narrow(largest / 127.0f);
#elif KV_F16
    ((DEVICE u16*)row.elements)[i] = (u16)narrow(value);
#else
    ((DEVICE float*)row.elements)[i] = value;
#endif
}

// A warp stores one key, or one value, in a `paged_head`.
INLINE void store_key(CONSTANT Arguments& a, Token token, u32 kv_head, DEVICE u8* to, u32 lane) {
    Head head = open_head(a, token.row, QUERY_WIDTH + kv_head * HEAD_SIZE, kv_head, a.key_norm, KEY_NORM, lane, 32);
    float key[CEIL_DIV(HEAD_SIZE, 32)];
    UNROLL for (u32 i = 0; i < HEAD_SIZE; i += 32) key[i / 32] = rotated(head, smaller(i + lane, HEAD_SIZE - 1));
    UNROLL for (u32 i = 0; i < HEAD_SIZE; i += 32) {
        if (i + lane < HEAD_SIZE) cache(key_row(to, token.position), i + lane, key[i / 32]);
    }
}

INLINE void store_value(CONSTANT Arguments& a, Token token, u32 kv_head, DEVICE u8* to, u32 lane) {
    if (LATENT) return;
    Head head = open_head(a, token.row, QUERY_WIDTH + KV_WIDTH + kv_head * HEAD_SIZE, kv_head, nullptr, 0, lane, 32);
    for (u32 i = lane; i < HEAD_SIZE; i += 32) cache(value_row(to, token.position), i, head.values[i]);
}
