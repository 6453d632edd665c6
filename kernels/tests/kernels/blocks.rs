//! Every block format decoded a weight at a time in `f64`, sharing no code with the kernels.

use half::{bf16, f16};
use particle_kernels::{Format, Matrix};
use proptest::prelude::*;

const IQ4_LEVELS: [f64; 16] =
    [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];

/// Weight `i` of one block, and the size of the terms that it is the difference of.
fn weight(format: Format, block: &[u8], i: usize) -> (f64, f64) {
    let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f64();
    let field = |at: usize, from: usize, width: usize| f64::from((block[at] >> from) & ((1 << width) - 1) as u8);
    let nibble = |at: usize| field(at + i % 16, i % 32 / 16 * 4, 4);
    let two_bits = |at: usize| field(at + i / 128 * 32 + i % 32, i % 128 / 32 * 2, 2);
    let plain = |value: f64| (value, value.abs());
    let shifted = |scale: f64, code: f64, zero: f64| (scale * (code - zero), scale.abs() * (code + zero));
    let less = |product: f64, minimum: f64| (product - minimum, product.abs() + minimum.abs());
    let six_bit_scaled = |code: f64| {
        let [scale, minimum] = [0, 1].map(|which| match i / 32 {
            group @ 0..4 => field(4 + 4 * which + group, 0, 6),
            group => field(8 + group, 4 * which, 4) + 16.0 * field(4 * which + group, 6, 2),
        });
        less(half(0) * scale * code, half(2) * minimum)
    };
    let short = |at: usize| usize::from(u16::from_le_bytes([block[at], block[at + 1]]));
    let word = |at: usize| short(at) | short(at + 2) << 16;
    // Bit `i % 8` of a run of signs. With seven of them, the eighth is their parity.
    let sign = |signs: usize| if signs >> (i % 8) & 1 == 1 { -1.0 } else { 1.0 };
    let sign_of_seven = |signs: usize| sign(signs & 127 | ((signs & 127).count_ones() as usize % 2) << 7);
    let iq2 = |index: usize, scale: f64, sign: f64| {
        let level = format.book()[index] >> (i % 4 * 8 + i % 8 / 4 * 4) & 15;
        shifted(half(0) * (0.5 + scale) / 4.0, sign * [8.0, 25.0, 43.0][level as usize] + 43.0, 43.0)
    };
    let iq3_level = |index: usize| (format.book()[index] >> (i % 4 * 8) & 15) as usize;
    match format {
        Format::Q4_1 => less(half(0) * nibble(4), -half(2)),
        Format::Q5_1 => less(half(0) * (nibble(8) + 16.0 * field(4 + i / 8, i % 8, 1)), -half(2)),
        Format::Q2_0 => shifted(half(0), field(2 + i / 4, i % 4 * 2, 2), 1.0),
        Format::MXFP4 => {
            let code = nibble(1) as usize;
            let value = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8] * if code < 8 { 1.0 } else { -1.0 };
            shifted(2f64.powi(i32::from(block[0]) - 127), value + 6.0, 6.0)
        }
        Format::IQ2_XXS => {
            let rest = word(6 + i / 32 * 8);
            iq2(block[2 + i / 32 * 8 + i % 32 / 8].into(), (rest >> 28) as f64, sign_of_seven(rest >> (i % 32 / 8 * 7)))
        }
        Format::IQ2_XS => {
            let run = short(2 + i / 8 * 2);
            iq2(run & 511, field(66 + i / 32, i % 32 / 16 * 4, 4), sign_of_seven(run >> 9))
        }
        Format::IQ2_S => {
            let index = usize::from(block[2 + i / 8]) + 256 * field(66 + i / 32, i % 32 / 8 * 2, 2) as usize;
            iq2(index, field(74 + i / 32, i % 32 / 16 * 4, 4), sign(block[34 + i / 8].into()))
        }
        Format::IQ3_XXS => {
            let rest = word(66 + i / 32 * 4);
            let size = [4.0, 12.0, 20.0, 28.0, 36.0, 44.0, 52.0, 62.0][iq3_level(block[2 + i / 4].into())];
            let scale = half(0) * (0.5 + (rest >> 28) as f64) / 2.0;
            shifted(scale, sign_of_seven(rest >> (i % 32 / 8 * 7)) * size + 62.0, 62.0)
        }
        Format::IQ3_S => {
            let level = iq3_level(usize::from(block[2 + i / 4]) + 256 * field(66 + i / 32, i % 32 / 4, 1) as usize);
            let scale = half(0) * (1.0 + 2.0 * field(106 + i / 64, i % 64 / 32 * 4, 4));
            shifted(scale, sign(block[74 + i / 8].into()) * (1 + 2 * level) as f64 + 15.0, 15.0)
        }
        Format::F32 => plain(f32::from_le_bytes(block.try_into().unwrap()).into()),
        Format::F16 => plain(half(0)),
        Format::BF16 => plain(bf16::from_le_bytes([block[0], block[1]]).to_f64()),
        Format::Q4_0 => shifted(half(0), nibble(2), 8.0),
        Format::Q5_0 => shifted(half(0), nibble(6) + 16.0 * field(2 + i / 8, i % 8, 1), 16.0),
        Format::Q8_0 => shifted(half(0), f64::from(block[2 + i] as i8) + 128.0, 128.0),
        Format::Q2_K => less(half(80) * field(i / 16, 0, 4) * two_bits(16), half(82) * field(i / 16, 4, 4)),
        Format::Q3_K => {
            let run = i / 16;
            let scale = field(96 + run % 8, run / 8 * 4, 4) + 16.0 * field(104 + run % 4, run / 4 * 2, 2) - 32.0;
            shifted(half(108) * scale, two_bits(32) + 4.0 * field(i % 32, i / 32, 1), 4.0)
        }
        Format::Q4_K => six_bit_scaled(field(16 + i / 64 * 32 + i % 32, i % 64 / 32 * 4, 4)),
        Format::Q5_K => {
            six_bit_scaled(field(48 + i / 64 * 32 + i % 32, i % 64 / 32 * 4, 4) + 16.0 * field(16 + i % 32, i / 32, 1))
        }
        Format::Q6_K => {
            let code = field(i / 128 * 64 + i % 64, i % 128 / 64 * 4, 4) + 16.0 * two_bits(128);
            shifted(half(208) * f64::from(block[192 + i / 16] as i8), code, 32.0)
        }
        Format::IQ4_NL => shifted(half(0), IQ4_LEVELS[nibble(2) as usize] + 128.0, 128.0),
        Format::IQ4_XS => {
            let group = i / 32;
            let scale = field(4 + group / 2, group % 2 * 4, 4) + 16.0 * field(2 + group / 4, group % 4 * 2, 2) - 32.0;
            shifted(half(0) * scale, IQ4_LEVELS[nibble(8 + 16 * group) as usize] + 128.0, 128.0)
        }
    }
}

pub fn decode(matrix: &Matrix) -> Vec<(f64, f64)> {
    let format = matrix.format;
    let blocks = matrix.bytes().chunks(matrix.format.block_bytes());
    blocks.flat_map(|block| (0..format.block_len()).map(move |i| weight(format, block, i))).collect()
}

proptest! {
    #![proptest_config(crate::cases(16))]

    #[test]
    fn decoding_rounds_each_weight_once(seed: u64, blocks in 1..12usize, power in -5..3i32) {
        for &format in Format::ALL {
            let matrix = Matrix::random(format, 1, blocks * format.block_len(), seed, 10f32.powi(power)).unwrap();
            let mut decoded = vec![f32::NAN; matrix.columns];
            format.decode(matrix.bytes(), &mut decoded);
            for (&actual, (expected, _)) in decoded.iter().zip(decode(&matrix)) {
                prop_assert_eq!(actual, expected as f32, "{}", format);
            }
        }
    }
}

/// The sums come from llama.cpp's `gguf.dequantize` of the same bytes, which reach every entry of each code book.
#[test]
fn weights_are_those_that_llama_cpp_decodes() {
    for (format, expected) in [
        (Format::IQ2_XXS, 33380155.625),
        (Format::IQ2_XS, 22552245.375),
        (Format::IQ2_S, 3415292.75),
        (Format::IQ3_XXS, -56467077.0),
        (Format::IQ3_S, 67111194.0),
        (Format::Q2_0, 16557720.0),
        (Format::Q4_1, 139606491.0),
        (Format::Q5_1, 270306026.0),
        (Format::MXFP4, -638724.0),
    ] {
        let mixed = |index: usize| {
            let product = (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            ((product ^ product >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
        };
        let mut bytes = Vec::from_iter((0..1024 * format.block_bytes()).map(mixed));
        // Factors of 1 keep the sum exact.
        let factors: &[u8] = match format {
            Format::MXFP4 => &[128],
            Format::Q4_1 | Format::Q5_1 => &[0, 0x3c, 0, 0x3c],
            _ => &[0, 0x3c],
        };
        bytes.chunks_mut(format.block_bytes()).for_each(|block| block[..factors.len()].copy_from_slice(factors));
        let mut weights = vec![0.0; 1024 * format.block_len()];
        format.decode(&bytes, &mut weights);
        let terms = weights.iter().enumerate().map(|(index, &weight)| f64::from(weight) * (index % 1009 + 1) as f64);
        assert_eq!(terms.sum::<f64>(), expected, "{format}");
    }
}
