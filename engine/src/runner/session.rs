//! One runner and one sequence: the easy way in.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use particle_kernels::Draw;

use super::segment::{Output, Segment, retractable};
use super::sequence::{Observer, Sequence};
use super::steps::Runner;
use crate::experts::source::Source;
use crate::{Model, Result, Settings};

/// The runner's methods, such as [`Runner::take_metrics`], are the session's too.
pub struct Session {
    pub(super) runner: Runner,
    pub(super) sequence: Sequence,
    /// All tokens, if a rewind has taken the sequence further back. The next batch catches up.
    ahead: Option<Vec<u32>>,
}

impl Session {
    /// Plans the memory, starts the back end and brings the common weights in.
    pub fn new(model: Arc<Model>, settings: &Settings) -> Result<Session> {
        Runner::new(model, settings).map(Session::from)
    }

    /// See [`Runner::with_source`].
    pub fn with_source(
        model: Arc<Model>,
        settings: &Settings,
        source: impl FnOnce(&Model) -> Result<Arc<dyn Source>>,
    ) -> Result<Session> {
        Runner::with_source(model, settings, source).map(Session::from)
    }

    /// Appends `tokens`, and returns the logits after the last.
    ///
    /// After an error the session is still usable, and [`Session::tokens`] lists the tokens that were completed.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        self.advance(tokens, 1, |_, _| Ok(()))?;
        Ok(self.runner.head(0, &[None])?.0.values)
    }

    /// Like [`Session::feed`], but only the largest logits are right, and the others may be anywhere below them.
    pub fn feed_greedy(&mut self, token: u32) -> Result<&[f32]> {
        Ok(self.feed_for_draw(token, Some(Draw::default()))?.logits)
    }

    /// Appends `token`, when all that is wanted of its logits is `draw`. See [`Segment::draw`].
    pub fn feed_for_draw(&mut self, token: u32, draw: Option<Draw>) -> Result<Output<'_>> {
        self.advance(&[token], 1, |_, _| Ok(()))?;
        let position = self.computed() - 1;
        let vocabulary = self.runner.model.config.shape.vocabulary;
        let (all, lone) = self.runner.head(0, &[draw])?;
        let (logits, drawn) = lone.row(&all, 0, vocabulary);
        Ok(Output { segment: 0, position, logits, drawn })
    }

    /// Appends `tokens` and computes no logits.
    pub fn prepare(&mut self, tokens: &[u32]) -> Result<()> {
        self.advance(tokens, 0, |_, _| Ok(()))
    }

    /// Appends `tokens`, and hands over the position and logits of each in turn.
    pub fn feed_all(&mut self, tokens: &[u32], each: impl FnMut(usize, &[f32])) -> Result<()> {
        self.feed_last(tokens, tokens.len(), each)
    }

    /// Like [`Session::feed_all`], for only the last `wanted` of `tokens`.
    pub fn feed_last(&mut self, tokens: &[u32], wanted: usize, mut each: impl FnMut(usize, &[f32])) -> Result<()> {
        self.advance(tokens, wanted, |runner, batch| {
            runner.hand_over(batch, |output| each(output.position, output.logits))
        })
    }

    /// Unlike a step, it keeps the batches that were completed before an error.
    fn advance(
        &mut self,
        tokens: &[u32],
        logits: usize,
        mut after_batch: impl FnMut(&mut Runner, &[Segment]) -> Result<()>,
    ) -> Result<()> {
        let retractable = retractable(tokens.len(), logits);
        let owed = if tokens.is_empty() { &[] } else { &self.tokens()[self.sequence.tokens().len()..] };
        let tokens = &[owed, tokens].concat();
        let mut whole = Segment { logits, retractable, ..Segment::new(&mut self.sequence, tokens) };
        let limit = self.runner.admit(std::slice::from_ref(&whole))?;
        for start in (0..tokens.len()).step_by(limit) {
            let mut batch = [whole.piece(start..tokens.len().min(start + limit))];
            self.runner.run_batch(&mut batch)?;
            self.ahead.take_if(|ahead| ahead.len() <= batch[0].sequence.tokens().len());
            after_batch(&mut self.runner, &batch)?;
        }
        Ok(())
    }

    /// The tokens that the next ones will follow.
    pub fn tokens(&self) -> &[u32] {
        self.ahead.as_deref().unwrap_or(self.sequence.tokens())
    }

    /// How many of them need not be computed again.
    pub fn computed(&self) -> usize {
        self.sequence.tokens().len()
    }

    /// Keeps only the first `len` tokens. Those after a model's nearest checkpoint are fed again, with the next ones.
    pub fn rewind(&mut self, len: usize) {
        let len = len.min(self.tokens().len());
        self.ahead = (self.sequence.reach(len) < len).then(|| self.tokens()[..len].to_vec());
        self.sequence.rewind(len);
    }

    /// See [`Runner::save`]. Tokens that a rewind has left to be computed again are fed first.
    pub fn save(&mut self, out: &mut impl std::io::Write) -> Result<()> {
        if let Some(all) = self.ahead.take() {
            self.prepare(&all[self.computed()..])?;
        }
        self.runner.save(&self.sequence, out)
    }

    /// Replaces its tokens with saved ones.
    pub fn load(&mut self, input: &mut impl std::io::Read) -> Result<()> {
        self.sequence = self.runner.load(input)?;
        self.ahead = None;
        Ok(())
    }

    pub fn set_observer(&mut self, observer: Option<Box<dyn Observer>>) {
        self.sequence.set_observer(observer);
    }
}

impl From<Runner> for Session {
    fn from(runner: Runner) -> Session {
        Session { sequence: runner.sequence(), runner, ahead: None }
    }
}

impl Deref for Session {
    type Target = Runner;

    fn deref(&self) -> &Runner {
        &self.runner
    }
}

impl DerefMut for Session {
    fn deref_mut(&mut self) -> &mut Runner {
        &mut self.runner
    }
}
