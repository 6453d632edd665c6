//! A back end's working values, and the small operations on them that layers are put together from.

use crate::{Error, Matrix, Result};

/// One row for each token of the batch. [`crate::Shape::width`] says how long a row may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    Residual,
    /// A block's input. Only products read it.
    Normed,
    Qkv,
    Attended,
    /// A block's output, if it is not simply added to the residual.
    Branch,
    /// What says how much of that each residual stream takes.
    Gates,
    /// For sparse attention, a whole number for each page. Bit `i` says whether its block `i` is seen.
    Selection,
    /// These three hold what lies between two steps.
    Packed,
    Wide,
    Spare,
}

impl Buffer {
    pub const ALL: [Buffer; 10] = {
        use Buffer::*;
        [Residual, Normed, Qkv, Attended, Branch, Gates, Selection, Packed, Wide, Spare]
    };

    /// Whole rows of `width` values.
    pub fn rows(self, width: usize) -> View {
        View { buffer: self, stride: width, column: 0, len: width, runs: 1, step: width }
    }
}

/// In each row of `stride` values: `runs` runs of `len` values, `step` apart, from `column` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub buffer: Buffer,
    pub stride: usize,
    pub column: usize,
    pub len: usize,
    pub runs: usize,
    pub step: usize,
}

impl View {
    /// Of each run, `len` values from `start` on.
    pub fn columns(self, start: usize, len: usize) -> View {
        View { column: self.column + start, len, ..self }
    }

    /// Cuts a view of one run into runs of `len`.
    pub fn split(self, len: usize) -> View {
        View { len, runs: self.len / len, step: len, ..self }
    }

    /// The columns of a run. Runs repeat, so that one can serve many.
    pub fn run(&self, index: usize) -> std::ops::Range<usize> {
        let start = self.column + index % self.runs * self.step;
        start..start + self.len
    }

    pub(crate) fn check(&self, width: usize) -> Result<()> {
        let are_apart = self.runs == 1 || self.runs > 1 && self.len <= self.step;
        if are_apart && self.len > 0 && self.run(self.runs - 1).end <= self.stride && self.stride <= width {
            return Ok(());
        }
        Err(Error(format!("{self:?} does not fit rows of {width} values")))
    }
}

/// What each run of a view `y` gets from the same run of a view `x`, and of a view `g`.
/// A `g` whose runs have one value uses it throughout.
#[derive(Clone, Copy, Debug)]
pub enum Map<'a> {
    Copy,
    /// `y = rms_norm(x) * weights`, whose runs repeat.
    Norm(Option<&'a Matrix>),
    /// `y = x / sqrt(x · x + epsilon)`
    Unit,
    /// `y = silu(scale * x)`
    Silu {
        scale: f32,
    },
    /// `y = (y + x) * scale`
    Add {
        scale: f32,
    },
    /// `y = x * sigmoid(g)`
    SigmoidGate(View),
    /// `y = x * silu(g)`
    SiluGate(View),
    /// `y += x * 2 sigmoid(scale * g)`
    Inject {
        gates: View,
        scale: f32,
    },
    /// `y` has one run: the mean over all of `x * sigmoid(g)`.
    Blend(View),
    /// `y` has one value for each run: the signed square root of `x · g / sqrt(len)`, at least 0.001 in size.
    Match(View),
}

impl Map<'_> {
    pub fn gates(self) -> Option<View> {
        match self {
            Map::SigmoidGate(gates) | Map::SiluGate(gates) | Map::Blend(gates) | Map::Match(gates) => Some(gates),
            Map::Inject { gates, .. } => Some(gates),
            _ => None,
        }
    }

    /// Fails unless the views fit each other, and buffers with rows of `width`.
    pub(crate) fn check(self, from: View, to: View, width: impl Fn(Buffer) -> usize) -> Result<()> {
        let sources = || self.gates().into_iter().chain([from]);
        sources().chain([to]).try_for_each(|view| view.check(width(view.buffer)))?;
        let fits = to.len == if matches!(self, Map::Match(_)) { 1 } else { from.len }
            && self.gates().is_none_or(|gates| gates.len == from.len || gates.len == 1)
            && !matches!(self, Map::Norm(Some(weights)) if !weights.floats().len().is_multiple_of(from.len))
            && sources().all(|view| view.buffer != Buffer::Normed)
            && sources().all(|view| view.buffer != to.buffer || view.stride == to.stride);
        if fits { Ok(()) } else { Err(Error(format!("{self:?} cannot take {from:?} to {to:?}"))) }
    }
}
