// What the shared kernels need from Metal. cuda.h defines the same names, but for the last few, and explains them.

#include <metal_stdlib>
using metal::exp;
using metal::fabs;
using metal::fma;
using metal::fmax;
using metal::log;
using metal::sqrt;

// Only the explicit `fma` calls may fuse, so that every specialization of a sum has the same bits.
#pragma STDC FP_CONTRACT OFF

typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;

#define DEVICE device
#define SHARED threadgroup
#define THREAD thread
#define CONSTANT constant
#define TABLE constant
#define SHARED_ARRAY(type, name, length) threadgroup type name[length]
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#define UNROLL_BY_FOUR _Pragma("clang loop unroll_count(4)")
#define ROLLED _Pragma("clang loop unroll(disable)")

#define KERNEL                                                                               \
    [[max_total_threads_per_threadgroup(THREADS)]] kernel void run(                          \
        constant Arguments& a [[buffer(0)]], uint thread_id [[thread_index_in_threadgroup]], \
        uint3 block_id [[threadgroup_position_in_grid]])
#define THREAD_ID thread_id
#define BLOCK_ID block_id

INLINE void block_barrier() {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device);
}

INLINE u32 shuffle(u32 value, u32 lane) { return metal::simd_shuffle(value, ushort(lane)); }
INLINE u32 shuffle_xor(u32 value, u32 mask) { return metal::simd_shuffle_xor(value, ushort(mask)); }
INLINE u32 warp_largest(u32 value) { return metal::simd_max(value); }

INLINE float float_of(u32 bits) { return as_type<float>(bits); }
INLINE u32 bits_of(float value) { return as_type<uint>(value); }
INLINE float widen(u32 bits) { return float(as_type<half>(ushort(bits))); }
INLINE u32 narrow(float value) { return as_type<ushort>(half(value)); }

INLINE int dot_bytes(u32 codes, u32 inputs, int sum) {
    uchar4 a = as_type<uchar4>(codes);
    char4 b = as_type<char4>(inputs);
    return sum + int(a.x) * int(b.x) + int(a.y) * int(b.y) + int(a.z) * int(b.z) + int(a.w) * int(b.w);
}

INLINE u32 pick_bytes(u32 low, u32 high, u32 selector) {
    u32 picked = 0;
    UNROLL for (u32 i = 0; i < 4; i++) {
        u32 index = selector >> 4 * i;
        picked |= (((index & 4) != 0 ? high : low) >> 8 * (index & 3) & 255) << 8 * i;
    }
    return picked;
}

INLINE u32 pick_or_zero(u32 low, u32 high, u32 selector) {
    return pick_bytes(low, high, selector) & pick_bytes(~0u, 0, selector >> 1 & 0x4444u);
}

INLINE u32 funnel(u32 low, u32 high, u32 shift) { return u32((u64(high) << 32 | low) >> shift); }

#define LOAD_WEIGHTS(type, at) (*(device const type*)(at))
INLINE uint4 fresh_quad(device const uint4* at) { return *at; }

// Metal has no prefetch, and a serial encoder finishes one dispatch before it starts the next.
INLINE void prefetch_line(device const u8*) {}
INLINE void prefetch(device const u8*, u32, u32) {}
INLINE void await_inputs() {}
INLINE void admit_next() {}
INLINE void publish() {}
INLINE void publish_to_host() {}

// 8 by 8 floats that a warp holds between its lanes. All of them call each function, with the same arguments.
typedef metal::simdgroup_float8x8 Square;
INLINE Square zero_square() { return metal::make_filled_simdgroup_matrix<float, 8>(0.0f); }

INLINE Square load_square(threadgroup const float* from, u32 stride) {
    Square square;
    metal::simdgroup_load(square, from, stride);
    return square;
}

INLINE void store_square(Square square, threadgroup float* to, u32 stride) {
    metal::simdgroup_store(square, to, stride);
}

INLINE void add_square_product(thread Square& sum, Square left, Square right) {
    metal::simdgroup_multiply_accumulate(sum, left, right, sum);
}
