// What the kernels for runs of positions share with their merge. A token's runs depend on its own position alone, so its
// bits do not depend on its batch.

// Such a token has runs of LONG_RUN, by attend_long.cu. LONG_CONTEXT is 0 where there is no such kernel.
INLINE bool has_long_runs(u32 last) { return LONG_CONTEXT > 0 && last - earliest(last) >= LONG_CONTEXT; }

// Head `head` of token `index`. It has PART floats for each run.
INLINE DEVICE float* parts_of(CONSTANT Arguments& a, u32 index, u32 head) {
    return a.parts + (index * HEADS + head) * a.runs * PART;
}
