//! SHA-256, as FIPS 180-4 defines it, on two leaves at once with the SHA extensions and on sixteen with AVX-512.

use std::arch::x86_64::*;
use std::array::from_fn;

use bytemuck::{cast, pod_read_unaligned};

use super::{Hash, Hasher, LEAF};

/// The first 32 fraction bits of a root of each of the first primes.
const fn roots<const N: usize>(degree: u32) -> [u32; N] {
    let (mut roots, mut found, mut prime) = ([0; N], 0, 2u128);
    while found < N {
        let mut divisor = 2;
        while prime % divisor != 0 {
            divisor += 1;
        }
        if divisor == prime {
            let mut root = 0u128;
            let mut bit = 1 << 36;
            while bit > 0 {
                root |= if (root | bit).pow(degree) <= prime << (32 * degree) { bit } else { 0 };
                bit >>= 1;
            }
            roots[found] = root as u32;
            found += 1;
        }
        prime += 1;
    }
    roots
}

const INITIAL: [u32; 8] = roots(2);
const K: [u32; 64] = roots(3);
/// The block that follows every whole leaf.
const PADDING: [u32; 16] = [1 << 31, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 8 * LEAF as u32];
/// Shuffles big-endian words to little-endian.
const SWAP: [u8; 16] = [3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12];

pub fn available() -> impl Iterator<Item = Hasher> {
    // SAFETY: it is handed out only if the features are detected below.
    let two = Hasher { name: "sha-ni-x2", kernel: |leaves, out| unsafe { two_at_once(leaves, out) } };
    // SAFETY: likewise.
    let sixteen = Hasher { name: "avx512-x16", kernel: |leaves, out| unsafe { sixteen_at_once(leaves, out) } };
    let has_sha = is_x86_feature_detected!("sha") && is_x86_feature_detected!("ssse3");
    let has_avx512 = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
    has_sha.then_some(two).into_iter().chain(has_avx512.then_some(sixteen))
}

fn to_hash(words: [u32; 8]) -> Hash {
    cast(words.map(u32::to_be_bytes))
}

/// Unrolls a loop over 16 indices, so that arrays stay in registers.
macro_rules! sixteen_times {
    ($index:ident, $body:block) => { sixteen_times!($index, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15) };
    ($index:ident, $body:block, $($value:literal)*) => { $({ let $index: usize = $value; $body })* };
}

/// The round instruction can start again before its last result is ready, so a second leaf is nearly free.
#[target_feature(enable = "sha,ssse3")]
fn two_at_once(leaves: &[[u8; LEAF]], out: &mut Vec<Hash>) -> usize {
    let (pairs, keys) = (leaves.as_chunks::<2>().0, cast::<_, [__m128i; 16]>(K));
    for pair in pairs {
        let [a, b, c, d, e, f, g, h] = INITIAL;
        // The order of words that the instructions use.
        let mut states: [[__m128i; 2]; 2] = [cast([f, e, b, a, h, g, d, c]); 2];
        for start in (0..=LEAF).step_by(64) {
            let mut words: [[__m128i; 4]; 2] = [cast(PADDING); 2];
            if start < LEAF {
                for (words, leaf) in words.iter_mut().zip(pair) {
                    *words = pod_read_unaligned(&leaf[start..start + 64]);
                    words.iter_mut().for_each(|four| *four = _mm_shuffle_epi8(*four, cast(SWAP)));
                }
            }
            let mut working = states;
            sixteen_times!(step, {
                for ([abef, cdgh], w) in working.iter_mut().zip(&mut words) {
                    let [now, second, third, last] = [step % 4, (step + 1) % 4, (step + 2) % 4, (step + 3) % 4];
                    let keyed = _mm_add_epi32(w[now], keys[step]);
                    *cdgh = _mm_sha256rnds2_epu32(*cdgh, *abef, keyed);
                    *abef = _mm_sha256rnds2_epu32(*abef, *cdgh, _mm_shuffle_epi32::<0x0e>(keyed));
                    if step < 12 {
                        let seventh_last = _mm_alignr_epi8::<4>(w[last], w[third]);
                        let partial = _mm_add_epi32(_mm_sha256msg1_epu32(w[now], w[second]), seventh_last);
                        w[now] = _mm_sha256msg2_epu32(partial, w[last]);
                    }
                }
            });
            for (state, &more) in states.as_flattened_mut().iter_mut().zip(working.as_flattened()) {
                *state = _mm_add_epi32(*state, more);
            }
        }
        out.extend(cast::<_, [[u32; 8]; 2]>(states).map(|[f, e, b, a, h, g, d, c]| to_hash([a, b, c, d, e, f, g, h])));
    }
    2 * pairs.len()
}

/// Each 32-bit lane hashes a leaf.
#[target_feature(enable = "avx512f,avx512bw")]
fn sixteen_at_once(leaves: &[[u8; LEAF]], out: &mut Vec<Hash>) -> usize {
    // Fewer leaves than this are hashed sooner one by one.
    const FEWEST: usize = 5;
    let mut done = 0;
    for group in leaves.chunks(16).filter(|group| group.len() >= FEWEST) {
        let lanes: [&[u8; LEAF]; 16] = from_fn(|lane| &group[lane % group.len()]);
        let mut state: [__m512i; 8] = cast(INITIAL.map(|word| [word; 16]));
        let next = group.as_ptr_range().end.cast::<i8>();
        for start in (0..=LEAF).step_by(64) {
            let mut words: [__m512i; 16] = [_mm512_setzero_si512(); 16];
            if start < LEAF {
                sixteen_times!(lane, {
                    _mm_prefetch::<_MM_HINT_T1>(next.wrapping_add(16 * start + 64 * lane));
                    words[lane] =
                        _mm512_shuffle_epi8(pod_read_unaligned(&lanes[lane][start..start + 64]), cast([SWAP; 4]));
                });
                words = zip_halves(zip_halves(zip_halves(zip_halves(words))));
            } else {
                sixteen_times!(index, { words[index] = _mm512_set1_epi32(PADDING[index] as i32) });
            }
            compress(&mut state, words);
        }
        let state: [[u32; 16]; 8] = cast(state);
        out.extend((0..group.len()).map(|lane| to_hash(state.map(|words| words[lane]))));
        done += group.len();
    }
    done
}

/// Four of these transpose a matrix of 16 by 16.
#[target_feature(enable = "avx512f")]
#[inline]
fn zip_halves(rows: [__m512i; 16]) -> [__m512i; 16] {
    let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    let picks = [low, _mm512_add_epi32(low, _mm512_set1_epi32(8))];
    let mut out = rows;
    sixteen_times!(row, { out[row] = _mm512_permutex2var_epi32(rows[row / 2], picks[row % 2], rows[row / 2 + 8]) });
    out
}

#[target_feature(enable = "avx512f")]
#[inline]
fn compress(state: &mut [__m512i; 8], mut w: [__m512i; 16]) {
    // Truth tables of three inputs.
    const XOR: i32 = 0x96;
    const CHOOSE: i32 = 0xca;
    const MAJORITY: i32 = 0xe8;
    macro_rules! sigma {
        ($x:expr, $a:literal, $b:literal, $third:ident $c:literal) => {
            _mm512_ternarylogic_epi32::<XOR>(_mm512_ror_epi32::<$a>($x), _mm512_ror_epi32::<$b>($x), $third::<$c>($x))
        };
    }
    let (add, mut working) = (|x, y| _mm512_add_epi32(x, y), *state);
    for keys in K.as_chunks::<16>().0 {
        sixteen_times!(t, {
            let [a, b, c, d, e, f, g, h] = working;
            let keyed = add(h, add(w[t], _mm512_set1_epi32(keys[t] as i32)));
            let first =
                add(add(keyed, _mm512_ternarylogic_epi32::<CHOOSE>(e, f, g)), sigma!(e, 6, 11, _mm512_ror_epi32 25));
            let second = add(sigma!(a, 2, 13, _mm512_ror_epi32 22), _mm512_ternarylogic_epi32::<MAJORITY>(a, b, c));
            working = [add(first, second), a, b, c, add(d, first), e, f, g];
            // The word for 16 rounds later, which fills the time that this round waits for its own results.
            if keys[0] != K[48] {
                let early = sigma!(w[(t + 1) % 16], 7, 18, _mm512_srli_epi32 3);
                let late = sigma!(w[(t + 14) % 16], 17, 19, _mm512_srli_epi32 10);
                w[t] = add(add(w[t], early), add(w[(t + 9) % 16], late));
            }
        });
    }
    state.iter_mut().zip(working).for_each(|(word, more)| *word = add(*word, more));
}
