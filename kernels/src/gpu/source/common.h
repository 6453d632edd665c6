// Small types and reductions that every kernel uses. A warp (Metal's SIMD group) has 32 lanes.

#define WARPS (THREADS / 32)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define LOWEST (-3.0e38f)

typedef DEVICE const u8* Bytes;

struct Words {
    u32 at[4];
};

struct Floats {
    float at[4];
};

INLINE Words words_of(uint4 quad) {
    Words words = {{quad.x, quad.y, quad.z, quad.w}};
    return words;
}

INLINE Floats floats_of(uint4 quad) {
    Floats floats = {{float_of(quad.x), float_of(quad.y), float_of(quad.z), float_of(quad.w)}};
    return floats;
}

INLINE uint4 quad_of(u32 x, u32 y, u32 z, u32 w) {
    uint4 quad;
    quad.x = x, quad.y = y, quad.z = z, quad.w = w;
    return quad;
}

INLINE uint2 pair_of(u32 x, u32 y) {
    uint2 pair;
    pair.x = x, pair.y = y;
    return pair;
}

INLINE u32 smaller(u32 a, u32 b) { return a < b ? a : b; }
INLINE u32 larger(u32 a, u32 b) { return a > b ? a : b; }
INLINE float exchange(float value, u32 mask) { return float_of(shuffle_xor(bits_of(value), mask)); }

// Every lane gets the same bits.
INLINE float warp_sum(float value) {
    UNROLL for (u32 mask = 16; mask > 0; mask /= 2) value += exchange(value, mask);
    return value;
}

// Integers that sort as the floats do.
INLINE u32 sort_key(float value) { return bits_of(value) ^ (bits_of(value) >> 31 != 0 ? ~0u : 0x80000000u); }

INLINE float warp_max(float value) {
    u32 key = warp_largest(sort_key(value));
    return float_of(key ^ (key >> 31 != 0 ? 0x80000000u : ~0u));
}

INLINE float sigmoid(float x) { return 1.0f / (1.0f + exp(-x)); }
INLINE float silu(float x) { return x / (1.0f + exp(-x)); }

INLINE float norm_factor(float squares, u32 length) { return 1.0f / sqrt(squares / (float)length + EPSILON); }

// The whole block calls this, with a float of `partials` for each warp. Every thread gets the same bits.
INLINE float block_sum(float value, SHARED float* partials, u32 member) {
    value = warp_sum(value);
    block_barrier();
    if (member % 32 == 0) partials[member / 32] = value;
    block_barrier();
    return warp_sum(member % 32 < WARPS ? partials[member % 32] : 0.0f);
}
