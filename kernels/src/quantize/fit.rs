//! Chooses the scales and codes of 256 weights, as `weight = scale * code - min` in groups.
//!
//! The groups are searched side by side, one in each vector lane, so every loop over `G` compiles to SIMD
//! and gives the same bytes on every processor.

use std::array::from_fn;
use std::ops::RangeInclusive;

use half::f16;

/// Weights in a super-block.
pub const SPAN: usize = 256;

/// How many steps more than the codes have to lay over a group's range. More steps clip its extremes.
const STRETCHES: [f32; 9] = [0.0, -0.9, -0.6, -0.3, 0.2, 0.4, 0.6, 0.8, 1.0];

/// A scale and a minimum for each of `G` groups.
#[derive(Clone, Copy)]
pub struct Grid<const G: usize> {
    pub scale: [f32; G],
    pub min: [f32; G],
}

/// Small integers that share one half-precision unit.
pub struct Multiples<const G: usize> {
    pub unit: f16,
    pub counts: [i8; G],
}

/// The weighted sums of codes `q`, of `q * q` and of `q * x`, from which any grid's error follows.
struct Moments<const G: usize> {
    q: [f32; G],
    qq: [f32; G],
    qx: [f32; G],
}

/// `G` groups of `N` weights, transposed. Codes that start at zero come with a minimum; signed ones do not.
pub struct Groups<const G: usize, const N: usize> {
    x: [[f32; G]; N],
    /// The cost of an error in each weight: large weights matter more.
    cost: [[f32; G]; N],
    total_cost: [f32; G],
    total_x: [f32; G],
    lowest: f32,
    highest: f32,
}

impl<const G: usize, const N: usize> Groups<G, N> {
    pub fn new(values: &[f32; SPAN], codes: RangeInclusive<i8>) -> Self {
        let x: [[f32; G]; N] = from_fn(|i| from_fn(|g| values[g * N + i]));
        let rms = Self::sum(|i, g| x[i][g] * x[i][g]).map(|squares| (squares / N as f32).sqrt());
        let cost: [[f32; G]; N] = from_fn(|i| from_fn(|g| rms[g] + x[i][g].abs()));
        let total_cost = Self::sum(|i, g| cost[i][g]);
        let total_x = Self::sum(|i, g| cost[i][g] * x[i][g]);
        Self { x, cost, total_cost, total_x, lowest: f32::from(*codes.start()), highest: f32::from(*codes.end()) }
    }

    /// The best unconstrained grid: least squares on the codes of each of several trial grids.
    pub fn fit(&self) -> Grid<G> {
        let (mut low, mut high) = ([0.0; G], self.x[0]);
        for row in &self.x {
            low = from_fn(|g| if row[g] < low[g] { row[g] } else { low[g] });
            high = from_fn(|g| if row[g] > high[g] { row[g] } else { high[g] });
        }
        let trial = |stretch: f32| match self.has_min() {
            true => Grid { scale: from_fn(|g| (high[g] - low[g]) / (self.highest + stretch)), min: low.map(|v| -v) },
            // The largest weight takes the lowest code, which has no positive twin.
            false => Grid {
                scale: from_fn(|g| if high[g] > -low[g] { high[g] } else { low[g] } / (self.lowest - stretch)),
                min: [0.0; G],
            },
        };
        let (mut best, mut least) = (trial(0.0), [f32::INFINITY; G]);
        // The last two rounds start again from the best so far.
        for stretch in STRETCHES.map(Some).into_iter().chain([None; 2]) {
            let moments = self.moments(&stretch.map_or(best, trial));
            let grid = self.least_squares(&moments);
            let error = self.error(&grid, &moments);
            for g in 0..G {
                if error[g] < least[g] {
                    (least[g], best.scale[g], best.min[g]) = (error[g], grid.scale[g], grid.min[g]);
                }
            }
        }
        best
    }

    /// A grid whose scales and minimums are multiples in `counts`, each rounded the way that errs less.
    pub fn fit_multiples(&self, counts: RangeInclusive<i8>) -> (Multiples<G>, Multiples<G>, Grid<G>) {
        let first = f32::from(*counts.start());
        let last = f32::from(*counts.end());
        let unit_of = |values: &[f32; G]| {
            let extreme = values.iter().fold(0.0f32, |most, &v| if v.abs() > most.abs() { v } else { most });
            Multiples { unit: f16::from_f32(extreme / if first < 0.0 { first } else { last }), counts: [0; G] }
        };
        let ideal = self.fit();
        let mut scales = unit_of(&ideal.scale);
        let mut mins = unit_of(&ideal.min);
        let scale_unit = scales.unit.to_f32();
        let min_unit = mins.unit.to_f32();
        let (mut best, mut least) = (Grid { scale: [0.0; G], min: [0.0; G] }, [f32::INFINITY; G]);
        let nudges = [(-0.5, -0.5), (0.5, 0.5), (-0.5, 0.5), (0.5, -0.5)];
        for (scale_nudge, min_nudge) in &nudges[..if self.has_min() { 4 } else { 2 }] {
            let scale = ideal.scale.map(|v| nearest(v * inverse(scale_unit) + scale_nudge, first, last));
            let min = ideal.min.map(|v| nearest(v * inverse(min_unit) + min_nudge, first, last));
            let grid = Grid { scale: scale.map(|n| n * scale_unit), min: min.map(|n| n * min_unit) };
            let error = self.error(&grid, &self.moments(&grid));
            for g in 0..G {
                if error[g] < least[g] {
                    (least[g], best.scale[g], best.min[g]) = (error[g], grid.scale[g], grid.min[g]);
                    (scales.counts[g], mins.counts[g]) = (scale[g] as i8, min[g] as i8);
                }
            }
        }
        (scales, mins, best)
    }

    /// Each weight's code on `grid`, counted from the lowest code, in the weights' own order.
    pub fn codes(&self, grid: &Grid<G>) -> [u8; SPAN] {
        let step = grid.scale.map(inverse);
        let mut codes = [0; SPAN];
        for (i, row) in self.x.iter().enumerate() {
            let row: [f32; G] = from_fn(|g| self.code(row[g], grid.min[g], step[g]) - self.lowest + ROUNDER);
            for g in 0..G {
                codes[g * N + i] = row[g].to_bits() as u8;
            }
        }
        codes
    }

    fn has_min(&self) -> bool {
        self.lowest == 0.0
    }

    fn code(&self, x: f32, min: f32, step: f32) -> f32 {
        nearest((x + min) * step, self.lowest, self.highest)
    }

    fn moments(&self, grid: &Grid<G>) -> Moments<G> {
        let step = grid.scale.map(inverse);
        let mut sums = Moments { q: [0.0; G], qq: [0.0; G], qx: [0.0; G] };
        for (x, cost) in self.x.iter().zip(&self.cost) {
            for g in 0..G {
                let code = self.code(x[g], grid.min[g], step[g]);
                let weighted = cost[g] * code;
                sums.q[g] += weighted;
                sums.qq[g] += weighted * code;
                sums.qx[g] += weighted * x[g];
            }
        }
        sums
    }

    fn least_squares(&self, sums: &Moments<G>) -> Grid<G> {
        let min = from_fn(|g| {
            let spread = self.total_cost[g] * sums.qq[g] - sums.q[g] * sums.q[g];
            let fitted = (sums.q[g] * sums.qx[g] - sums.qq[g] * self.total_x[g]) / spread;
            // Equal codes leave only the mean to match, and the formats store no negative minimum.
            let min =
                if spread > 1e-5 * sums.q[g] * sums.q[g] { fitted } else { -self.total_x[g] / self.total_cost[g] };
            if self.has_min() && min > 0.0 { min } else { 0.0 }
        });
        Grid { scale: from_fn(|g| (sums.qx[g] + min[g] * sums.q[g]) * inverse(sums.qq[g])), min }
    }

    /// The weighted squared error, less a term that no grid changes.
    fn error(&self, grid: &Grid<G>, sums: &Moments<G>) -> [f32; G] {
        from_fn(|g| {
            let scale = grid.scale[g];
            let min = grid.min[g];
            scale * (scale * sums.qq[g] - 2.0 * (sums.qx[g] + min * sums.q[g]))
                + min * (min * self.total_cost[g] + 2.0 * self.total_x[g])
        })
    }

    fn sum(term: impl Fn(usize, usize) -> f32) -> [f32; G] {
        (0..N).fold([0.0; G], |sums, i| from_fn(|g| sums[g] + term(i, g)))
    }
}

/// Adding this leaves a small number's nearest integer in the low bits; `round` is a library call on plain x86-64.
const ROUNDER: f32 = 12_582_912.0;

/// The integer in `lowest..=highest` that is nearest to `value`.
pub fn nearest(value: f32, lowest: f32, highest: f32) -> f32 {
    let value = if value > lowest { value } else { lowest };
    let value = if value < highest { value } else { highest };
    value + ROUNDER - ROUNDER
}

/// `1 / value`, or zero for zero.
pub fn inverse(value: f32) -> f32 {
    if value == 0.0 { 0.0 } else { 1.0 / value }
}
