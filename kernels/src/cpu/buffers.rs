//! The CPU's working values, and the small operations on them.

use crate::os::Floats;
use crate::simd::with_simd;
use crate::{Batch, Buffer, Error, Isa, Map, Pool, Result, Shape, View, math};

/// By [`Buffer`].
pub struct Buffers {
    all: Vec<Floats>,
    widths: [usize; Buffer::ALL.len()],
}

/// All buffers but one that is being written.
#[derive(Clone, Copy)]
pub struct Others<'a> {
    before: &'a [Floats],
    after: &'a [Floats],
}

impl<'a> Others<'a> {
    pub fn get(self, buffer: Buffer) -> Result<&'a [f32]> {
        let later = || self.after.get((buffer as usize).checked_sub(self.before.len() + 1)?);
        let found = self.before.get(buffer as usize).or_else(later);
        found.map(|floats| &floats[..]).ok_or_else(|| Error(format!("an operation both reads and writes {buffer:?}")))
    }
}

impl std::ops::Index<Buffer> for Buffers {
    type Output = [f32];

    fn index(&self, buffer: Buffer) -> &[f32] {
        &self.all[buffer as usize]
    }
}

impl Buffers {
    pub fn new(shape: &Shape, batch: usize) -> Result<Buffers> {
        let widths = Buffer::ALL.map(|buffer| shape.width(buffer));
        Ok(Buffers { all: widths.iter().map(|width| Floats::new(batch * width)).collect::<Result<_>>()?, widths })
    }

    pub fn width(&self, buffer: Buffer) -> usize {
        self.widths[buffer as usize]
    }

    /// So many rows of `to`, to write, and the other buffers to read meanwhile.
    pub fn split(&mut self, to: View, tokens: usize) -> Result<(&mut [f32], Others<'_>)> {
        to.check(self.width(to.buffer))?;
        let (before, rest) = self.all.split_at_mut(to.buffer as usize);
        let (own, after) = rest.split_first_mut().expect("there is one for each buffer");
        Ok((&mut own[..tokens * to.stride], Others { before, after }))
    }

    pub fn map(&mut self, pool: &mut Pool, job: MapJob, tokens: usize) -> Result<()> {
        let MapJob { map, from, to, .. } = job;
        map.check(from, to, |buffer| self.width(buffer))?;
        let (out, others) = self.split(to, tokens)?;
        pool.for_chunks(out, to.stride, |token, out| {
            let reads_itself = map.gates().into_iter().chain([from]).any(|view| view.buffer == to.buffer);
            let copy = if reads_itself { out.to_vec() } else { Vec::new() };
            let row = |view: View| others.get(view.buffer).map_or(&copy[..], |rows| &rows[token * view.stride..]);
            job.run(row(from), map.gates().map_or(&[], row), out);
        });
        Ok(())
    }

    /// Brings the wanted rows together.
    pub fn narrow(&mut self, batch: &Batch, view: View) -> Result<()> {
        let (values, _) = self.split(view, batch.tokens())?;
        let mut kept = 0;
        for (_, rows) in batch.attending(true) {
            values.copy_within(rows.start * view.stride..rows.end * view.stride, kept * view.stride);
            kept += rows.len();
        }
        Ok(())
    }

    pub fn release(&mut self) {
        self.all.iter_mut().for_each(Floats::release);
    }
}

#[derive(Clone, Copy)]
pub struct MapJob<'a> {
    pub isa: Isa,
    pub epsilon: f32,
    pub map: Map<'a>,
    pub from: View,
    pub to: View,
}

impl MapJob<'_> {
    /// For one token's rows.
    fn run(self, from: &[f32], gates: &[f32], to: &mut [f32]) {
        let runs = if matches!(self.map, Map::Blend(_)) { self.from.runs } else { self.to.runs };
        with_simd!(self.isa, _ => for run in 0..runs {
            let x = &from[self.from.run(run)];
            let g = self.map.gates().map_or(x, |view| &gates[view.run(run)]);
            let y = &mut to[self.to.run(run)];
            match self.map {
                Map::Copy => y.copy_from_slice(x),
                Map::Norm(Some(weights)) => {
                    y.copy_from_slice(x);
                    math::rms_norm(y, &weights.floats()[run * x.len() % weights.floats().len()..], self.epsilon);
                }
                Map::Norm(None) | Map::Unit => {
                    let count = if matches!(self.map, Map::Unit) { 1 } else { x.len() };
                    let scale = math::inverse_root(x, count, self.epsilon);
                    update(y, x, g, #[inline(always)] |_, x, _| x * scale);
                }
                Map::Silu { scale } => update(y, x, g, #[inline(always)] |_, x, _| math::silu(scale * x)),
                Map::Add { scale } => update(y, x, g, #[inline(always)] |y, x, _| (y + x) * scale),
                Map::SigmoidGate(_) => update(y, x, g, #[inline(always)] |_, x, g| x * math::sigmoid(g)),
                Map::SiluGate(_) => update(y, x, g, #[inline(always)] |_, x, g| x * math::silu(g)),
                Map::Inject { scale, .. } => {
                    update(y, x, g, #[inline(always)] |y, x, g| x.mul_add(2.0 * math::sigmoid(scale * g), y));
                }
                Map::Blend(_) => {
                    if run == 0 {
                        y.fill(0.0);
                    }
                    let share = 1.0 / runs as f32;
                    update(y, x, g, #[inline(always)] |y, x, g| x.mul_add(share * math::sigmoid(g), y));
                }
                Map::Match(_) => {
                    let product = math::dot(x, g) / (x.len() as f32).sqrt();
                    y[0] = if product == 0.0 { 0.0 } else { product.abs().max(1e-6).sqrt() * product.signum() };
                }
            }
        });
    }
}

/// `y = each(y, x, g)`, element by element.
#[inline(always)]
fn update(y: &mut [f32], x: &[f32], g: &[f32], each: impl Fn(f32, f32, f32) -> f32) {
    if let &[g] = g {
        for (y, &x) in y.iter_mut().zip(x) {
            *y = each(*y, x, g);
        }
    } else {
        for ((y, &x), &g) in y.iter_mut().zip(x).zip(g) {
            *y = each(*y, x, g);
        }
    }
}
