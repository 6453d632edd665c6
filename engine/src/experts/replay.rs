//! What any cache would have made of a trace. The decisions are those of a live run in which every guess is read.

use particle_kernels::Pick;
use particle_kernels::routing::Routes;
use serde::Serialize;

use super::cache::{Content, Load};
use super::planner::{Planner, Row};
use crate::formats::trace::{Batch, Trace};
use crate::policy::{CachePolicy, Routing};
use crate::settings::Count;
use crate::{Error, Result, Settings};

/// The fields mean what those of [`crate::Metrics`] do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    pub tokens: u64,
    pub hits: u64,
    pub misses: u64,
    pub prefetch_used: u64,
    /// Read for misses, and for guesses right or wrong.
    pub bytes: u64,
}

impl Counts {
    pub fn hit_rate(&self) -> Option<f64> {
        crate::metrics::share(self.hits, self.misses + self.prefetch_used)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Replay {
    pub prefill: Counts,
    pub decode: Counts,
}

impl Replay {
    /// With `slots` in each layer, and the policies of `settings`.
    pub fn of(trace: &Trace, settings: &Settings, slots: usize) -> Result<Replay> {
        if settings.steers() && trace.router.is_none() {
            return Err(Error::Invalid(
                "`route-policy` needs the routers' scores, which a trace of version 1 lacks".into(),
            ));
        }
        Replayer::new(trace, settings, slots)?.run(|_, _| ())
    }

    /// With Belady's evictions, which take the expert whose next use is furthest away, and without prefetch.
    pub fn optimal(trace: &Trace, slots: usize) -> Result<Replay> {
        let settings = Settings { prefetch: Count(0), ..Settings::default() };
        let foresee = |planner: &mut Planner, batches: &[Batch]| planner.policy = Box::new(Belady::new(trace, batches));
        Replayer::new(trace, &settings, slots)?.run(foresee)
    }
}

struct Replayer<'a> {
    trace: &'a Trace,
    planner: Planner,
    dense_layers: usize,
    /// For each layer with experts and each slot: whether it holds a guess that has not been used.
    guessed: Vec<Vec<bool>>,
}

impl<'a> Replayer<'a> {
    fn new(trace: &'a Trace, settings: &Settings, slots: usize) -> Result<Self> {
        let slots = slots.clamp(trace.top_k, trace.experts);
        let dense_layers = trace.router.as_ref().map_or(0, |router| router.dense_layers);
        let layers = trace.expert_bytes.len();
        let planner = Planner::new(settings, dense_layers..dense_layers + layers, trace.mixture(), slots)?;
        Ok(Replayer { trace, planner, dense_layers, guessed: vec![vec![false; slots]; layers] })
    }

    /// `prepare` sees each run of batches that starts from an empty cache.
    fn run(mut self, prepare: impl Fn(&mut Planner, &[Batch])) -> Result<Replay> {
        let mut replay = Replay::default();
        for batches in self.trace.batches.chunk_by(|_, next| !next.clear) {
            self.planner.clear();
            prepare(&mut self.planner, batches);
            for batch in batches {
                self.batch(batch, if batch.is_decode() { &mut replay.decode } else { &mut replay.prefill })?;
            }
        }
        Ok(replay)
    }

    fn batch(&mut self, batch: &Batch, counts: &mut Counts) -> Result<()> {
        counts.tokens += batch.tokens as u64;
        let rows = self.rows(batch);
        for index in (0..self.guessed.len()).filter(|_| !batch.clear) {
            self.planner.lend(self.dense_layers + index, batch.lent, false);
        }
        if batch.picks.is_empty() {
            return Ok(());
        }
        for layer in 0..self.dense_layers + batch.picks.len() {
            if layer >= self.dense_layers {
                self.request(layer, batch, &rows, counts)?;
            }
            for (later, ahead) in self.planner.lookahead(layer, &rows) {
                let is_asked = |layer, distance| (self.dense_layers.saturating_add(layer), distance) == (later, ahead);
                let early = batch.early.iter().filter(|early| is_asked(early.layer, early.ahead));
                let early =
                    early.filter(|_| self.planner.needs_early_router()).flat_map(|it| it.picks.iter().zip(&it.weights));
                let early = Vec::from_iter(early.map(|(&expert, &weight)| Pick { expert, weight }));
                let expected = self.planner.predict(later, ahead, &rows, &early)?;
                for load in self.planner.guesses(later, ahead, &rows, &expected) {
                    self.guess(later, load, counts);
                }
            }
        }
        if batch.picks.len() == self.guessed.len() && self.trace.router.is_some() {
            self.planner.refills().into_iter().for_each(|(layer, load)| self.guess(layer, load, counts));
        }
        Ok(())
    }

    /// Version 1 has no IDs, and its last layer's picks are all that tells how many logits were wanted.
    fn rows(&self, batch: &Batch) -> Vec<Row> {
        if self.trace.router.is_none() {
            let tokens = batch.picks.iter().map(Vec::len).max().unwrap_or(0) / self.trace.top_k;
            return vec![Row { token: 0, is_decode: tokens == 1, is_wanted: true }; tokens];
        }
        let stretches = batch.stretches.iter().flat_map(|stretch| std::iter::repeat_n(stretch, stretch.tokens));
        batch
            .ids
            .iter()
            .zip(stretches)
            .map(|(&token, it)| Row { token, is_decode: it.decode, is_wanted: it.logits })
            .collect()
    }

    fn request(&mut self, layer: usize, batch: &Batch, rows: &[Row], counts: &mut Counts) -> Result<()> {
        let index = layer - self.dense_layers;
        let mut routes = self.routes(batch, index)?;
        if self.planner.steers() {
            let picks = self.planner.steer(layer, rows, &routes)?;
            routes.assign(&self.trace.mixture(), &picks)?;
        }
        let schedule = self.planner.request(layer, rows, &routes);
        let guessed = &mut self.guessed[index];
        let used = schedule.hits.iter().filter(|hit| std::mem::take(&mut guessed[hit.slot])).count();
        schedule.misses.iter().for_each(|miss| guessed[miss.slot] = false);
        counts.prefetch_used += used as u64;
        counts.hits += (schedule.hits.len() - used) as u64;
        counts.misses += schedule.misses.len() as u64;
        counts.bytes = counts.bytes.saturating_add(schedule.misses.len() as u64 * self.trace.expert_bytes[index]);
        Ok(())
    }

    fn routes(&self, batch: &Batch, index: usize) -> Result<Routes> {
        let Trace { experts, top_k, .. } = *self.trace;
        let picks = &batch.picks[index];
        let mut routes = Routes::default();
        if let Some(router) = &self.trace.router {
            routes.scores.clone_from(&batch.scores[index]);
            routes.ranking.clone_from(&routes.scores);
            routes.ranking.iter_mut().zip(router.biases[index].iter().cycle()).for_each(|(rank, bias)| *rank += bias);
        } else {
            // The picks share all of the score.
            routes.scores.resize(picks.len() / top_k * experts, 0.0);
            for (branch, &expert) in picks.iter().enumerate() {
                routes.scores[branch / top_k * experts + expert as usize] = 1.0 / top_k as f32;
            }
        }
        routes.assign(&self.trace.mixture(), picks)?;
        Ok(routes)
    }

    fn guess(&mut self, layer: usize, load: Load, counts: &mut Counts) {
        self.planner.cache(layer).contents[load.slot] = Content::Expert(load.expert);
        self.guessed[layer - self.dense_layers][load.slot] = true;
        counts.bytes = counts.bytes.saturating_add(self.trace.expert_bytes[layer - self.dense_layers]);
    }
}

/// For each layer and expert: the numbers of the batches that will use it, the latest first.
struct Belady(Vec<Vec<Vec<usize>>>);

impl Belady {
    fn new(trace: &Trace, batches: &[Batch]) -> Belady {
        let mut uses = vec![vec![Vec::new(); trace.experts]; trace.expert_bytes.len()];
        for (number, batch) in batches.iter().enumerate().rev() {
            for (uses, picks) in uses.iter_mut().zip(&batch.picks) {
                picks.iter().for_each(|&expert| uses[expert as usize].push(number));
            }
        }
        Belady(uses)
    }
}

impl CachePolicy for Belady {
    fn observe(&mut self, layer: usize, batch: &[Routing]) {
        batch.iter().flat_map(|token| token.picks).for_each(|pick| _ = self.0[layer][pick.expert as usize].pop());
    }

    fn value(&self, layer: usize, expert: usize) -> f64 {
        self.0[layer][expert].last().map_or(f64::MIN, |&next| -(next as f64))
    }
}
