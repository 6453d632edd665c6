//! What `/metrics` reports, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The upper bounds of a histogram's buckets, in seconds.
const BOUNDS: [f64; 14] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 180.0, 600.0];

#[derive(Default)]
pub struct Histogram {
    at_most: [u64; BOUNDS.len()],
    count: u64,
    sum: f64,
}

impl Histogram {
    pub fn add(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.at_most.iter_mut().zip(BOUNDS).for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        self.count += 1;
        self.sum += seconds;
    }
}

#[derive(Default)]
pub struct Metrics {
    /// By status.
    pub responses: BTreeMap<u16, u64>,
    pub running: usize,
    pub waiting: usize,
    pub cached_positions: usize,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub steps: usize,
    pub failed_steps: usize,
    pub preemptions: usize,
    pub abandoned: usize,
    pub expert_hits: u64,
    pub expert_misses: u64,
    pub expert_bytes: u64,
    pub first_token: Histogram,
    pub between_tokens: Histogram,
}

#[derive(Clone, Default)]
pub struct SharedMetrics(Arc<Mutex<Metrics>>);

impl SharedMetrics {
    pub fn lock(&self) -> MutexGuard<'_, Metrics> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn heading(out: &mut Formatter, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(out, "# HELP particle_{name} {help}\n# TYPE particle_{name} {kind}")
}

impl Display for Metrics {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        heading(out, "responses_total", "counter", "HTTP responses.")?;
        for (status, count) in &self.responses {
            writeln!(out, "particle_responses_total{{status=\"{status}\"}} {count}")?;
        }
        let plain: [(&str, &dyn Display, &str); _] = [
            ("requests_running", &self.running, "Choices that hold a sequence."),
            ("requests_waiting", &self.waiting, "Choices in the queue."),
            ("prefix_cache_positions", &self.cached_positions, "Positions that the prefix cache holds in memory."),
            (
                "peak_memory_bytes",
                &particle_engine::machine::process_usage().peak_bytes,
                "The most memory that the process has had.",
            ),
            ("prompt_tokens_total", &self.prompt_tokens, "Prompt tokens of the choices that have ended."),
            ("cached_tokens_total", &self.cached_tokens, "Those of them that were not computed again."),
            ("generated_tokens_total", &self.generated_tokens, "Tokens drawn."),
            ("steps_total", &self.steps, "Steps of the model."),
            ("failed_steps_total", &self.failed_steps, "Steps that failed."),
            ("preemptions_total", &self.preemptions, "Sequences given up for lack of memory, to be computed again."),
            ("abandoned_total", &self.abandoned, "Choices whose client left."),
            ("expert_hits_total", &self.expert_hits, "Experts found in the cache."),
            ("expert_misses_total", &self.expert_misses, "Experts that were waited for."),
            ("expert_read_bytes_total", &self.expert_bytes, "Bytes of experts read."),
        ];
        for (name, value, help) in plain {
            heading(out, name, if name.ends_with("_total") { "counter" } else { "gauge" }, help)?;
            writeln!(out, "particle_{name} {value}")?;
        }
        let histograms = [
            ("time_to_first_token_seconds", &self.first_token, "From joining the queue to the first token."),
            ("time_between_tokens_seconds", &self.between_tokens, "From one token of a reply to the next."),
        ];
        for (name, Histogram { at_most, count, sum }, help) in histograms {
            heading(out, name, "histogram", help)?;
            for (bound, count) in BOUNDS.iter().zip(at_most) {
                writeln!(out, "particle_{name}_bucket{{le=\"{bound}\"}} {count}")?;
            }
            writeln!(out, "particle_{name}_bucket{{le=\"+Inf\"}} {count}")?;
            writeln!(out, "particle_{name}_sum {sum}\nparticle_{name}_count {count}")?;
        }
        Ok(())
    }
}
