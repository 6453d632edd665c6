// What the shared kernels need from CUDA. metal.h defines the same names.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE
#define SHARED
#define THREAD
#define CONSTANT const
#define TABLE __device__ const
#define SHARED_ARRAY(type, name, length) __shared__ __align__(16) type name[length]
#define INLINE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_BY_FOUR _Pragma("unroll 4")
#define ROLLED _Pragma("unroll 1")

// RESIDENT_BLOCKS blocks must fit on one multiprocessor, which limits the registers of each. Profilers show
// the kernel as PROGRAM.
#define KERNEL \
    extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) PROGRAM(const __grid_constant__ Arguments a)
#define THREAD_ID threadIdx.x
#define BLOCK_ID blockIdx

INLINE void block_barrier() { __syncthreads(); }
INLINE u32 shuffle(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }
INLINE u32 shuffle_xor(u32 value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }

INLINE u32 warp_largest(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, value);
#else
    for (u32 mask = 16; mask > 0; mask /= 2) value = max(value, shuffle_xor(value, mask));
    return value;
#endif
}

INLINE float float_of(u32 bits) { return __uint_as_float(bits); }
INLINE u32 bits_of(float value) { return __float_as_uint(value); }

INLINE float widen(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)bits));
    return value;
}

INLINE u32 narrow(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// `sum` plus the products of four unsigned bytes with four signed ones.
INLINE int dot_bytes(u32 codes, u32 inputs, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(codes), "r"(inputs));
    return sum;
}

// Byte i of the result is the byte of `high:low` that nibble i of `selector` names, which is below 8.
INLINE u32 pick_bytes(u32 low, u32 high, u32 selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
}

// The same, but a nibble from 8 up gives 0. The bytes must be below 128.
INLINE u32 pick_or_zero(u32 low, u32 high, u32 selector) { return pick_bytes(low, high, selector); }

// The 32 bits of `high:low` from bit `shift` on, which is below 32.
INLINE u32 funnel(u32 low, u32 high, u32 shift) { return __funnelshift_r(low, high, shift); }

// Weights never change while a kernel runs, so they take the read-only path, unless they have been copied.
#define LOAD_WEIGHTS(type, at) (STAGES > 0 ? *(const type*)(at) : __ldg((const type*)(at)))

// Goes past the first-level cache, whose lines may be stale until `await_inputs`.
INLINE uint4 fresh_quad(const uint4* at) { return __ldcg(at); }

INLINE void prefetch_line(const u8* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// A warp starts `bytes` on their way to the second-level cache.
INLINE void prefetch(const u8* at, u32 bytes, u32 lane) {
#if __CUDA_ARCH__ >= 900
    u32 skew = (u32)(u64)at & 15;
    if (lane == 0 && bytes >= 16) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at - skew), "r"((bytes + skew) & ~15u));
    }
#else
    for (u32 offset = lane * 128; offset < bytes; offset += 32 * 128) prefetch_line(at + offset);
#endif
}

// From Hopper on, a kernel starts while the one before it still runs. Every thread calls `await_inputs` before it
// writes anything or reads what that kernel writes, and `admit_next` lets the next one start.
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void admit_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets a kernel that is admitted from now on see this thread's writes before it awaits its inputs.
INLINE void publish() { __threadfence(); }

INLINE void publish_to_host() { __threadfence_system(); }

INLINE u32 shared_address(const void* at) { return (u32)__cvta_generic_to_shared(at); }

#if __CUDA_ARCH__ >= 900
// Hopper's copy engine. A barrier's phase ends when the bytes announced to it have arrived.

INLINE void open_barrier(u64* barrier, u32 announcers = 1) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(shared_address(barrier)),
                 "r"(announcers) : "memory");
}

INLINE void announce(u64* barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
}

// Weights are read once, so they are the first to leave the second-level cache.
INLINE void copy_bulk(uint4* to, const u8* from, u32 bytes, u64* barrier) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], policy; }" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}

INLINE void await_phase(u64* barrier, u32 phase) {
    for (u32 ended = 0; ended == 0;) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(ended) : "r"(shared_address(barrier)), "r"(phase % 2) : "memory");
    }
}
#endif

#if __CUDA_ARCH__ >= 800
// Tensor-core instructions, and what the kernels around them need. Metal has no counterpart.

// For the first `threads` threads of a block, once the others have left.
INLINE void team_barrier(u32 threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

INLINE void copy_async(uint4* to, const u8* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Copies are awaited in the groups that have been closed.
INLINE void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
INLINE void await_copies_but_last() { asm volatile("cp.async.wait_group 1;" ::: "memory"); }

// Four 8 x 8 matrices of halves. Lane 8m + r points at row r of matrix m.
INLINE uint4 load_matrices(const uint4* row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_address(row)) : "memory");
    return m;
}

INLINE uint4 load_matrices_transposed(const uint4* row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_address(row)) : "memory");
    return m;
}

// sums (16 x 8) += a (16 x 16) * b (16 x 8), each spread over the warp as PTX lays out m16n8k16.
INLINE void multiply_matrices(float* sums, uint4 a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same for m16n8k32, with unsigned bytes on the left and signed ones on the right.
INLINE void multiply_bytes(int* sums, uint4 a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

INLINE u32 narrow_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

INLINE float quick_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
#endif
