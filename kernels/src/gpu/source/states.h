// What the kernels with a recurrent state share. The first dimension of their grids is the stretch.

// Rows that take a state from one page to another. `from` is null at the start of a sequence.
struct Stretch {
    DEVICE const float* from;
    DEVICE float* to;
    u32 row, tokens;
};

struct Arguments {
    // Volatile, because a kernel reads them before `await_inputs`, when a cache could hold the last step's.
    DEVICE const volatile Stretch* stretches;
    DEVICE const float* input;
    // A convolution's taps, or each head's rate of decay.
    DEVICE const float* weights;
    DEVICE const float* qkv;
    DEVICE const float* alpha_bias;
    DEVICE float* output;
    // Where this part lies in a state.
    u64 place;
};

INLINE Stretch stretch_at(CONSTANT Arguments& a, u32 index) {
    DEVICE const volatile Stretch* at = a.stretches + index;
    Stretch stretch = {at->from, at->to, at->row, at->tokens};
    return stretch;
}
