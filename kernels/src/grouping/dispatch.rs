//! What a grouping sees, and what it decides.

use crate::routing::Routes;
use crate::{Error, Ffn, Matrix, Result, Shape};

/// Chooses at least one job. It is asked again about the others.
pub type Group = fn(&Ready) -> Dispatch;

/// An FFN and the tokens that go through it: those routed to `expert`, or all of them if that is `None`.
#[derive(Clone, Copy, Debug)]
pub struct Job<'a> {
    pub expert: Option<usize>,
    pub ffn: &'a Ffn,
    pub part: Part,
    pub tokens: usize,
}

impl<'a> Job<'a> {
    pub(crate) fn routed(expert: usize, ffn: &'a Ffn, routes: &Routes) -> Job<'a> {
        Job { expert: Some(expert), ffn, part: Part::Whole, tokens: routes.tokens_of(expert) }
    }

    /// Those that its part reads.
    pub fn matrices(&self) -> impl Iterator<Item = &'a Matrix> + use<'a> {
        let read = match self.part {
            Part::Whole => 0..3,
            Part::GateUp => 0..2,
            Part::Down => 2..3,
        };
        self.ffn.matrices().into_iter().take(read.end).skip(read.start)
    }
}

/// A streamed expert can start before its down matrix has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Whole,
    GateUp,
    Down,
}

/// The work that could start now.
pub struct Ready<'a> {
    /// At least one. The shared expert comes last.
    pub jobs: &'a [Job<'a>],
    /// If experts are streamed: those that have a slot, ready or not, and those that wait for one to come free.
    pub in_slots: usize,
    pub waiting: usize,
    pub threads: usize,
}

pub struct Dispatch {
    /// Indices into [`Ready::jobs`], in the order to run them.
    pub jobs: Vec<usize>,
    pub split: Split,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// The threads share the rows of all gate and up matrices, and after a barrier those of all down matrices.
    Rows,
    /// Each thread takes whole experts. Only the CPU can.
    Experts,
}

impl Ready<'_> {
    /// How many of the first jobs can run at once without leaving the disk idle.
    ///
    /// While experts wait for slots, small dispatches hand those over steadily, and the shared expert is kept for a
    /// moment when nothing else is ready.
    pub fn steady(&self) -> usize {
        let routed = self.jobs.iter().filter(|job| job.expert.is_some()).count();
        if self.waiting == 0 || routed == 0 { self.jobs.len() } else { routed.min(self.in_slots.div_ceil(4).max(1)) }
    }
}

/// A grouping, and the threads that it is for.
#[derive(Clone, Copy)]
pub struct Grouper {
    pub group: Group,
    pub threads: usize,
}

impl Grouper {
    /// Takes the next dispatch out of `jobs`. The counts are those of [`Ready`].
    pub fn take<'a>(self, jobs: &mut Vec<Job<'a>>, in_slots: usize, waiting: usize) -> Result<(Vec<Job<'a>>, Split)> {
        let dispatch = (self.group)(&Ready { jobs, in_slots, waiting, threads: self.threads });
        let mut left = Vec::from_iter(jobs.iter().copied().map(Some));
        let taken: Option<Vec<_>> = dispatch.jobs.iter().map(|&index| left.get_mut(index)?.take()).collect();
        let Some(taken) = taken.filter(|taken| !taken.is_empty()) else {
            let problem =
                format!("chose {:?} of {} jobs, but must take one or more, each once", dispatch.jobs, jobs.len());
            return Err(Error(format!("`grouping` {problem}")));
        };
        *jobs = left.into_iter().flatten().collect();
        Ok((taken, dispatch.split))
    }
}

/// Fails if two of `jobs` could write to the same place, or one beyond its buffer.
pub(crate) fn check_jobs(shape: &Shape, jobs: &[Job]) -> Result<()> {
    let mut is_taken = vec![false; shape.mixture.experts + 1];
    for &Job { expert, ffn, .. } in jobs {
        let width = if expert.is_some() { shape.mixture.width } else { ffn.gate.rows.min(shape.shared_width) };
        let sizes = ffn.matrices().map(|matrix| [matrix.rows, matrix.columns]);
        if sizes != [[width, shape.hidden], [width, shape.hidden], [shape.hidden, width]] {
            return Err(Error(format!("an FFN with matrices of {sizes:?} does not have the model's shape")));
        }
        if ffn
            .biases()
            .into_iter()
            .zip(sizes)
            .any(|(bias, [rows, _])| bias.is_some_and(|bias| bias.floats().len() != rows))
        {
            return Err(Error("an FFN's biases do not fit its matrices".into()));
        }
        let place = expert.map_or(0, |expert| expert.saturating_add(1));
        if is_taken.get_mut(place).is_none_or(|is_taken| std::mem::replace(is_taken, true)) {
            return Err(Error("a dispatch names an expert twice, or one that the model lacks".into()));
        }
    }
    Ok(())
}
