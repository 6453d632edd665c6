// Turns a row of LENGTH floats into the FORM that a product multiplies with, after an RMS norm if NORMED.
// With STAGED the row goes to the block's shared memory, and otherwise to device memory.

// FORM_F32: the floats.
// FORM_Q8: 16 signed codes for each run, padded to eight runs, then each run's scale and the sum of its codes.
// FORM_F16: halves, then the float that they are to be multiplied by.
// FORM_WOVEN: the same, padded to 128 halves. Of those, each 16 are four from a run of each of four pieces, whose runs
// are WOVEN_GAP apart: two of the first piece, two of the second and so on, and then the other two of each.
#define FORM_F32 0
#define FORM_Q8 1
#define FORM_F16 2
#define FORM_WOVEN 3

#if STAGED
#define INPUT SHARED
#else
#define INPUT DEVICE
#endif

#define PADDED_RUNS (CEIL_DIV(LENGTH, 128) * 8)
#define HALVES (FORM == FORM_WOVEN ? 16 * PADDED_RUNS : LENGTH)
// The size of a row, in units of 16 bytes.
#define INPUT_QUADS (FORM == FORM_F32 ? LENGTH / 4 : FORM == FORM_Q8 ? PADDED_RUNS * 3 / 2 : HALVES / 8 + 8)
#define ROUNDS CEIL_DIV(LENGTH / 4, THREADS)
#define PARTIALS (ROUNDS * WARPS)

// Every other eight runs are reversed, which puts the runs that neighbouring lanes read in different banks.
INLINE u32 place_of(u32 run) { return run ^ ((run & 8) != 0 ? 7 : 0); }

// Eight lanes share a scale. Rounds go side by side, so that their waits overlap, and one division serves four of them:
// an even lane works out a round's inverse, and the next its scale.
INLINE void round_to_bytes(THREAD const Floats* values, INPUT uint4* out, u32 member) {
    u32 eighth = member % 8, first_lane = member % 32 - eighth;
    UNROLL for (u32 first = 0; first < ROUNDS; first += 4) {
        float largest = 0.0f;
        UNROLL for (u32 pass = first; pass < smaller(first + 4, ROUNDS); pass++) {
            // Comparing bits makes a NaN the largest, so that it reaches every product.
            u32 bits = 0;
            UNROLL for (u32 i = 0; i < 4; i++) bits = larger(bits, bits_of(values[pass].at[i]) & 0x7fffffffu);
            UNROLL for (u32 mask = 1; mask < 8; mask *= 2) bits = larger(bits, shuffle_xor(bits, mask));
            if (pass == first || pass - first == eighth / 2) largest = float_of(bits);
        }
        bool is_scale = eighth % 2 == 1;
        u32 quotient = bits_of((is_scale ? largest : 127.0f) / (is_scale ? 127.0f : fmax(largest, 1e-36f)));
        u32 codes[4], sums[4], scales[4];
        UNROLL for (u32 i = 0; i < smaller(4, ROUNDS - first); i++) {
            float inverse = float_of(shuffle(quotient, first_lane + 2 * i));
            scales[i] = shuffle(quotient, first_lane + 2 * i + 1), codes[i] = 0;
            UNROLL for (u32 j = 0; j < 4; j++) {
                codes[i] |= (bits_of(values[first + i].at[j] * inverse + ROUNDER) & 255) << 8 * j;
            }
            sums[i] = (u32)dot_bytes(0x01010101u, codes[i], 0);
            UNROLL for (u32 mask = 1; mask < 4; mask *= 2) sums[i] += shuffle_xor(sums[i], mask);
        }
        UNROLL for (u32 i = 0; i < smaller(4, ROUNDS - first); i++) {
            u32 quad = (first + i) * THREADS + member;
            if (quad >= LENGTH / 4) continue;
            ((INPUT u32*)(out + place_of(quad / 4)))[quad % 4] = codes[i];
            uint2 factors = pair_of(scales[i], bits_of((float)(int)sums[i]));
            if (quad % 4 == 0) ((INPUT uint2*)(out + PADDED_RUNS))[quad / 4] = factors;
        }
    }
}

// The whole block calls this. The order of the norm's sum does not depend on the block's size.
INLINE void convert_row(DEVICE const uint4* source, DEVICE const uint4* norm, INPUT uint4* out, SHARED float* partials,
                        u32 member) {
    u32 lane = member % 32, warp = member / 32;
    Floats values[ROUNDS];
    UNROLL for (u32 pass = 0; pass < ROUNDS; pass++) {
        u32 quad = pass * THREADS + member;
        values[pass] = floats_of(quad_of(0, 0, 0, 0));
        if (quad < LENGTH / 4) values[pass] = floats_of(fresh_quad(source + quad));
    }
#if NORMED
    Floats weights[ROUNDS];
    UNROLL for (u32 pass = 0; pass < ROUNDS; pass++) {
        weights[pass] = floats_of(norm[smaller(pass * THREADS + member, LENGTH / 4 - 1)]);
    }
    UNROLL for (u32 pass = 0; pass < ROUNDS; pass++) {
        float squares = 0.0f;
        UNROLL for (u32 i = 0; i < 4; i++) squares = fma(values[pass].at[i], values[pass].at[i], squares);
        squares = warp_sum(squares);
        if (lane == 0) partials[pass * WARPS + warp] = squares;
    }
    block_barrier();
    float total = 0.0f;
    for (u32 part = lane; part < CEIL_DIV(LENGTH, 128); part += 32) total += partials[part];
    float scale = norm_factor(warp_sum(total), LENGTH);
    UNROLL for (u32 pass = 0; pass < ROUNDS; pass++) {
        UNROLL for (u32 i = 0; i < 4; i++) values[pass].at[i] = values[pass].at[i] * scale * weights[pass].at[i];
    }
#endif
#if FORM == FORM_Q8
    round_to_bytes(values, out, member);
#elif FORM >= FORM_F16
    // A power of two brings the row's largest value to about 2^10, far from both ends of a half's range.
    float peak = 0.0f;
    UNROLL for (u32 pass = 0; pass < ROUNDS; pass++) {
        UNROLL for (u32 i = 0; i < 4; i++) peak = fmax(peak, fabs(values[pass].at[i]));
    }
    peak = warp_max(peak);
    block_barrier();
    if (lane == 0) partials[warp] = peak;
    block_barrier();
    u32 exponent = larger(bits_of(warp_max(partials[lane % WARPS])) >> 23, 11) - 10;
    float gain = float_of((254 - exponent) << 23);
    if (member == 0) out[HALVES / 8] = quad_of(exponent << 23, 0, 0, 0);
#endif
#if FORM != FORM_Q8
    UNROLL for (u32 pass = 0; pass < ROUNDS; pass++) {
        u32 quad = pass * THREADS + member;
        Floats four = values[pass];
#if FORM == FORM_F32
        if (quad < LENGTH / 4) {
            out[quad] = quad_of(bits_of(four.at[0]), bits_of(four.at[1]), bits_of(four.at[2]), bits_of(four.at[3]));
        }
#else
        u32 low = narrow_pair(four.at[0] * gain, four.at[1] * gain);
        u32 high = narrow_pair(four.at[2] * gain, four.at[3] * gain);
#if FORM == FORM_WOVEN
        u32 run = quad % 32 / 4, piece = run / (2 * WOVEN_GAP) * WOVEN_GAP + run % WOVEN_GAP;
        INPUT u32* sixteen = (INPUT u32*)out + (quad / 32 * 8 + run / WOVEN_GAP % 2 * 4 + quad % 4) * 8;
        if (quad < HALVES / 4) sixteen[piece] = low, sixteen[4 + piece] = high;
#else
        if (quad < LENGTH / 4) ((INPUT uint2*)out)[quad] = pair_of(low, high);
#endif
#endif
    }
#endif
}
