//! From a format that is known at run time to its layout: block sizes, codes and weights.

use super::Format;
use super::layouts::{Layout, with_layout};
use super::panel::{GROUP, Group, Panel, STRIP, float_run};
use crate::simd::{Scalar, Simd, each};

impl Format {
    pub fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// Weights in a block.
    pub fn block_len(self) -> usize {
        with_layout!(self, L => L::LEN, else 1)
    }

    #[inline(always)]
    pub fn block_bytes(self) -> usize {
        with_layout!(self, L => L::BYTES, else if self == Format::F32 { 4 } else { 2 })
    }

    /// The code book that its blocks index, if they do. `format/books.rs` has the layout of an entry.
    pub fn book(self) -> &'static [u32] {
        with_layout!(self, L => L::BOOK, else &[])
    }

    /// The size of `weights` weights, a whole number of blocks.
    pub fn bytes(self, weights: usize) -> usize {
        // Lengths are powers of two, and a division here would show in a decode step.
        (weights >> self.block_len().trailing_zeros()) * self.block_bytes()
    }

    /// Turns whole blocks into their weights.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        assert!(out.len().is_multiple_of(self.block_len()) && bytes.len() == self.bytes(out.len()));
        let (whole, rest) = out.split_at_mut(out.len() / GROUP * GROUP);
        let row = Panel::new(Scalar, bytes, bytes.len());
        Scalar.enable(
            #[inline(always)]
            || {
                for (index, strip) in whole.chunks_mut(STRIP).enumerate() {
                    if self.is_quantized() {
                        row.decode_groups(self, index * STRIP, strip);
                    } else {
                        row.dequantize(self, index * STRIP, strip);
                    }
                }
            },
        );
        if !rest.is_empty() {
            let (mut padded, mut group) = (bytes[self.bytes(whole.len())..].to_vec(), [0.0; GROUP]);
            padded.resize(self.bytes(GROUP), 0);
            self.decode(&padded, &mut group);
            rest.copy_from_slice(&group[..rest.len()]);
        }
    }
}

impl<S: Simd> Panel<'_, S> {
    #[inline(always)]
    pub fn block<L: Layout>(self, index: usize) -> Self {
        self.columns(index * L::BYTES, L::BYTES)
    }

    /// Fills `out` with the groups of a quantized format, from weight `column` on.
    #[inline(always)]
    pub fn unpack(self, format: Format, column: usize, out: &mut [Group<S>]) {
        with_layout!(format, L => self.unpack_as::<L>(column, out), else unreachable!("{format} has no codes"))
    }

    /// Not inlined, so that each layout is compiled once for all the kernels that go through a buffer.
    #[inline(never)]
    fn unpack_as<L: Layout>(self, column: usize, out: &mut [Group<S>]) {
        self.simd.enable(
            #[inline(always)]
            || {
                for (index, groups) in out.chunks_exact_mut(L::LEN / GROUP).enumerate() {
                    L::unpack(
                        self.block::<L>(column / L::LEN + index),
                        #[inline(always)]
                        |index, group| groups[index] = group,
                    );
                }
            },
        )
    }

    /// Fills `out`, whole groups and at most a strip, with the weights from `column` on.
    #[inline(always)]
    pub fn dequantize(self, format: Format, column: usize, out: &mut [S::Floats]) {
        let s = self.simd;
        match format {
            Format::F32 | Format::F16 | Format::BF16 => {
                let size = format.block_bytes();
                let runs = out.as_chunks_mut::<8>().0;
                for (index, runs) in runs.chunks_exact_mut(4 / size).enumerate() {
                    let words = self.words8(size * column + 32 * index);
                    runs[0] = float_run(s, format, &words, 0);
                    if size == 2 {
                        runs[1] = float_run(s, format, &words, 1);
                    }
                }
            }
            _ => {
                let mut groups = [Group::zero(s); STRIP / GROUP];
                self.unpack(format, column, &mut groups[..out.len() / GROUP]);
                for (group, out) in groups.iter().zip(out.as_chunks_mut::<4>().0.as_chunks_mut::<8>().0) {
                    for (word, out) in out.iter_mut().enumerate() {
                        *out = each!(byte => {
                            let code = s.convert(s.and(s.shr(group.codes[word], 8 * byte as u32), s.word(255)));
                            s.mul_add(code, group.scales[word / 4], group.offsets[word / 4])
                        });
                    }
                }
            }
        }
    }
}

impl Panel<'_, Scalar> {
    /// [`Panel::dequantize`] for one quantized row, in a loop along it that the compiler makes vectors of.
    #[inline(always)]
    fn decode_groups(self, format: Format, column: usize, out: &mut [f32]) {
        let mut groups = [Group::zero(Scalar); STRIP / GROUP];
        self.unpack(format, column, &mut groups[..out.len() / GROUP]);
        for (group, out) in groups.iter().zip(out.as_chunks_mut::<16>().0.as_chunks_mut::<2>().0) {
            let codes: [[u8; 16]; 2] = bytemuck::cast(group.codes);
            for (half, out) in out.iter_mut().enumerate() {
                *out = each!(i => f32::from(codes[half][i]).mul_add(group.scales[half], group.offsets[half]));
            }
        }
    }
}
