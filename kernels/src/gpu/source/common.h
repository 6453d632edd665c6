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

// At 1.5 * 2^23 a float's last place is worth 1, so adding this rounds and leaves the integer in the low bits.
#define ROUNDER 12582912.0f

// With the bits of `exp` in math.rs, so that an expert gives the same on the CPU.
INLINE float portable_exp(float x) {
    float bounded = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
    float shifted = bounded * 1.44269504f + ROUNDER, twos = shifted - ROUNDER;
    float rest = fma(twos, 1.90465421e-9f, fma(twos, -0.693147182f, bounded));
    float series = fma(fma(fma(1.0f / 5040.0f, rest, 1.0f / 720.0f), rest, 1.0f / 120.0f), rest, 1.0f / 24.0f);
    series = fma(fma(fma(fma(series, rest, 1.0f / 6.0f), rest, 0.5f), rest, 1.0f), rest, 1.0f);
    return x < -87.0f ? 0.0f : series * float_of((bits_of(shifted) + 127) << 23);
}

INLINE float sigmoid(float x) { return 1.0f / (1.0f + portable_exp(-x)); }
INLINE float silu(float x) { return x / (1.0f + portable_exp(-x)); }

INLINE float norm_factor(float squares, u32 length) { return 1.0f / sqrt(squares / (float)length + EPSILON); }

// The whole block calls this, with a float of `partials` for each warp. Every thread gets the same bits.
INLINE float block_sum(float value, SHARED float* partials, u32 member) {
    value = warp_sum(value);
    block_barrier();
    if (member % 32 == 0) partials[member / 32] = value;
    block_barrier();
    return warp_sum(member % 32 < WARPS ? partials[member % 32] : 0.0f);
}
