//! Turns FP32 weights into blocks. The bytes are the same on every processor.

mod fit;

use fit::{Groups, SPAN, inverse, nearest};
use half::{bf16, f16};

use crate::Format;

/// Fills its output, which is zeroed, with the blocks of 256 weights.
type Encoder = fn(&[f32; SPAN], &mut [u8]);

/// Writes finite weights in one format.
#[derive(Clone, Copy)]
pub struct Quantizer {
    format: Format,
    encode: Encoder,
}

impl Quantizer {
    /// There is one for each format that a conversion's recipe can ask for.
    pub fn new(format: Format) -> Option<Self> {
        let encode: Encoder = match format {
            Format::F32 => |x, out| each(x, out, f32::to_le_bytes),
            Format::F16 => |x, out| each(x, out, |value| f16::from_f32(value).to_le_bytes()),
            Format::BF16 => |x, out| each(x, out, |value| bf16::from_f32(value).to_le_bytes()),
            Format::Q8_0 => q8_0,
            Format::Q4_0 => small_blocks::<4>,
            Format::Q5_0 => small_blocks::<5>,
            Format::Q2_K => q2_k,
            Format::Q3_K => q3_k,
            Format::Q4_K => with_minimums::<4>,
            Format::Q5_K => with_minimums::<5>,
            Format::Q6_K => q6_k,
            _ => return None,
        };
        Some(Self { format, encode })
    }

    /// The blocks of `values`, whose length is a multiple of the format's block length.
    pub fn quantize(self, values: &[f32]) -> Vec<u8> {
        assert!(values.len().is_multiple_of(self.format.block_len()), "weights come in whole blocks");
        let (spans, rest) = values.as_chunks::<SPAN>();
        let last: [f32; SPAN] = std::array::from_fn(|i| rest.get(i).copied().unwrap_or_default());
        let mut bytes = vec![0; self.format.bytes(values.len().next_multiple_of(SPAN))];
        for (span, out) in spans.iter().chain([&last]).zip(bytes.chunks_mut(self.format.bytes(SPAN))) {
            (self.encode)(span, out);
        }
        bytes.truncate(self.format.bytes(values.len()));
        bytes
    }
}

fn each<const BYTES: usize>(values: &[f32], out: &mut [u8], encode: impl Fn(f32) -> [u8; BYTES]) {
    out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(bytes, &value)| *bytes = encode(value));
}

/// Stores `BITS` bits of each code, from bit `shift` up. Each run of `WIDTH` bytes takes `WIDTH` codes in its
/// lowest bits, the next `WIDTH` codes above them, and so on until the bytes are full.
fn pack<const BITS: usize, const WIDTH: usize>(codes: &[u8], shift: u32, out: &mut [u8]) {
    for (codes, bytes) in codes.chunks(8 / BITS * WIDTH).zip(out.as_chunks_mut::<WIDTH>().0) {
        for (level, codes) in codes.as_chunks::<WIDTH>().0.iter().enumerate() {
            for (byte, code) in bytes.iter_mut().zip(codes) {
                *byte |= ((code >> shift) & ((1 << BITS) - 1)) << (level * BITS);
            }
        }
    }
}

fn put(unit: f16, out: &mut [u8]) {
    out[..2].copy_from_slice(&unit.to_le_bytes());
}

fn q8_0(values: &[f32; SPAN], out: &mut [u8]) {
    for (values, block) in values.as_chunks::<32>().0.iter().zip(out.chunks_mut(34)) {
        let scale = values.iter().fold(0.0f32, |most, value| most.max(value.abs())) / 127.0;
        put(f16::from_f32(scale), block);
        let step = inverse(scale);
        each(values, &mut block[2..], |value| [nearest(value * step, -127.0, 127.0) as i8 as u8]);
    }
}

/// Q4_0 and Q5_0.
fn small_blocks<const BITS: u32>(values: &[f32; SPAN], out: &mut [u8]) {
    let groups = Groups::<8, 32>::new(values, -(1 << (BITS - 1))..=(1 << (BITS - 1)) - 1);
    let mut grid = groups.fit();
    let scales = grid.scale.map(f16::from_f32);
    grid.scale = scales.map(f16::to_f32);
    let size = out.len() / 8;
    for ((codes, scale), block) in groups.codes(&grid).chunks(32).zip(scales).zip(out.chunks_mut(size)) {
        put(scale, block);
        pack::<1, 1>(codes, 4, &mut block[2..size - 16]);
        pack::<4, 16>(codes, 0, &mut block[size - 16..]);
    }
}

fn q2_k(values: &[f32; SPAN], out: &mut [u8]) {
    let groups = Groups::<16, 16>::new(values, 0..=3);
    let (scales, mins, grid) = groups.fit_multiples(0..=15);
    pack::<4, 16>(bytemuck::cast_slice(&[scales.counts, mins.counts]), 0, &mut out[..16]);
    pack::<2, 32>(&groups.codes(&grid), 0, &mut out[16..80]);
    put(scales.unit, &mut out[80..]);
    put(mins.unit, &mut out[82..]);
}

fn q3_k(values: &[f32; SPAN], out: &mut [u8]) {
    let groups = Groups::<16, 16>::new(values, -4..=3);
    let (scales, _, grid) = groups.fit_multiples(-32..=31);
    let codes = groups.codes(&grid);
    let counts = scales.counts.map(|count| (count + 32) as u8);
    pack::<1, 32>(&codes, 2, &mut out[..32]);
    pack::<2, 32>(&codes, 0, &mut out[32..96]);
    pack::<4, 8>(&counts, 0, &mut out[96..104]);
    pack::<2, 4>(&counts, 4, &mut out[104..108]);
    put(scales.unit, &mut out[108..]);
}

/// Q4_K and Q5_K.
fn with_minimums<const BITS: u32>(values: &[f32; SPAN], out: &mut [u8]) {
    let groups = Groups::<8, 32>::new(values, 0..=(1 << BITS) - 1);
    let (scales, mins, grid) = groups.fit_multiples(0..=63);
    put(scales.unit, out);
    put(mins.unit, &mut out[2..]);
    let scale = scales.counts.map(|count| count as u8);
    let min = mins.counts.map(|count| count as u8);
    for j in 0..4 {
        out[4 + j] = scale[j] | scale[j + 4] >> 4 << 6;
        out[8 + j] = min[j] | min[j + 4] >> 4 << 6;
        out[12 + j] = scale[j + 4] & 15 | min[j + 4] << 4;
    }
    let codes = groups.codes(&grid);
    let low = out.len() - 128;
    pack::<1, 32>(&codes, 4, &mut out[16..low]);
    pack::<4, 32>(&codes, 0, &mut out[low..]);
}

fn q6_k(values: &[f32; SPAN], out: &mut [u8]) {
    let groups = Groups::<16, 16>::new(values, -32..=31);
    let (scales, _, grid) = groups.fit_multiples(-128..=127);
    let codes = groups.codes(&grid);
    pack::<4, 64>(&codes, 0, &mut out[..128]);
    pack::<2, 32>(&codes, 4, &mut out[128..192]);
    out[192..208].copy_from_slice(bytemuck::cast_slice(&scales.counts));
    put(scales.unit, &mut out[208..]);
}
