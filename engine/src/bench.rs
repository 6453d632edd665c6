//! One timed pass over fixed tokens.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::Serialize;
use xxhash_rust::xxh3::Xxh3;

use crate::turns::Turns;
use crate::{Error, Metrics, Result, Session};

/// What `particle bench --json` prints.
#[derive(Clone, Debug, Serialize)]
pub struct Pass {
    pub load_s: f64,
    pub prefill_tps: f64,
    /// 0 if there were no decode steps.
    pub decode_tps: f64,
    pub prefill_s: f64,
    /// The time of each decode step.
    pub step_s: Vec<f64>,
    /// The weights that a decode step reads.
    pub bytes_per_token: u64,
    /// See [`LogitsDigest`].
    pub logits_xxh3: String,
    pub settings: BTreeMap<String, String>,
    pub kernels: BTreeMap<String, String>,
    pub prefill: Metrics,
    pub decode: Metrics,
}

/// Ties a timed pass to logits that were checked: the 64-bit XXH3 of the rows' bytes. A greedy pass computes only each
/// row's largest logit, so its digest is of that and of its index.
pub struct LogitsDigest {
    greedy: bool,
    hash: Xxh3,
}

impl LogitsDigest {
    pub fn new(greedy: bool) -> LogitsDigest {
        LogitsDigest { greedy, hash: Xxh3::new() }
    }

    pub fn add(&mut self, logits: &[f32]) {
        if self.greedy {
            let best = argmax(logits);
            self.hash.update(bytemuck::cast_slice(&[best, logits[best as usize].to_bits()]));
        } else {
            self.hash.update(bytemuck::cast_slice(logits));
        }
    }

    pub fn finish(&self) -> String {
        format!("{:016x}", self.hash.digest())
    }
}

/// The first of the largest.
pub fn argmax(logits: &[f32]) -> u32 {
    (0..logits.len()).fold(0, |best, index| if logits[index] > logits[best] { index } else { best }) as u32
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Bench {
    /// How many of the tokens are fed together. The others follow one by one.
    pub prompt: usize,
    /// Whether a step needs only its largest logit, as in a greedy reply, and so may prune the head.
    pub greedy: bool,
    /// Passed through to the result.
    pub load_s: f64,
}

impl Bench {
    /// `each` gets the logits after the prompt and after each step, outside the timing. Logits that are not finite are
    /// an error, once `each` has had all rows.
    pub fn run(
        &self,
        session: &mut Session,
        tokens: &[u32],
        mut each: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<Pass> {
        let Some((prompt, steps)) = tokens.split_at_checked(self.prompt) else {
            let (prompt, given) = (self.prompt, tokens.len());
            return Err(Error::Invalid(format!("a prompt of {prompt} tokens needs more than the {given} given")));
        };
        session.check(tokens)?;
        let mut digest = LogitsDigest::new(self.greedy);
        let mut is_finite = true;
        let mut timed = |session: &mut Session, tokens: &[u32], greedy: bool| {
            session.offer_turn(0)?;
            session.turns().map(Turns::take_waited);
            let start = Instant::now();
            let logits = if greedy { session.feed_greedy(tokens[0])? } else { session.feed(tokens)? };
            let elapsed = start.elapsed();
            digest.add(logits);
            is_finite &= logits.iter().fold(true, |all, logit| all & logit.is_finite());
            each(logits)?;
            Ok((elapsed - session.turns().map(Turns::take_waited).unwrap_or_default()).as_secs_f64())
        };
        session.take_metrics();
        let prefill_s = timed(session, prompt, false)?;
        let prefill = session.take_metrics();
        let step_s = steps.chunks(1).map(|step| timed(session, step, self.greedy)).collect::<Result<Vec<_>>>()?;
        let decode = session.take_metrics();
        session.turns().map(Turns::finish).transpose()?;
        if !is_finite {
            return Err(session.explain_non_finite());
        }
        let model = session.model();
        let top_k = session.settings().active_experts.map_or(model.config.shape.mixture.top_k, |active| active.0);
        Ok(Pass {
            load_s: self.load_s,
            prefill_tps: prompt.len() as f64 / prefill_s,
            decode_tps: if steps.is_empty() { 0.0 } else { steps.len() as f64 / step_s.iter().sum::<f64>() },
            prefill_s,
            step_s,
            bytes_per_token: model.common_bytes() + top_k as u64 * model.expert_bytes(),
            logits_xxh3: digest.finish(),
            settings: session.settings().pairs().into_iter().collect(),
            kernels: session.kernels_used(),
            prefill,
            decode,
        })
    }
}
