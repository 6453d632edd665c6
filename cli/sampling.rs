//! The flags that say how tokens are drawn, which `run` and `serve` share.

use particle_engine::{Penalties, Sampling};

#[derive(clap::Args)]
pub struct SamplingArgs {
    /// 0 always takes the likeliest token [default: 0; 1 in `serve`]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// With a temperature, draw among the K likeliest tokens; 0 keeps all [default: 40; 0 in `serve`]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// With a temperature, draw among the fewest tokens that hold this share of the probability [default: 0.95; 1 in `serve`]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// With a temperature, draw among the tokens with at least this share of the likeliest one's probability
    #[arg(long, value_name = "P", default_value_t = 0.0, allow_negative_numbers = true)]
    min_p: f32,
    /// Above 1, makes the tokens of the prompt and of the reply so far less likely
    #[arg(long, value_name = "X", default_value_t = 1.0, allow_negative_numbers = true)]
    repetition_penalty: f32,
    /// Taken from the logit of each token that is in the reply so far
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    presence_penalty: f32,
    /// Taken from a token's logit for each time that it is in the reply so far
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    frequency_penalty: f32,
    /// Seed of the draws [default: 0; a new one for each request in `serve`]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
}

impl SamplingArgs {
    pub fn over(&self, defaults: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p,
            penalties: Penalties {
                repetition: self.repetition_penalty,
                presence: self.presence_penalty,
                frequency: self.frequency_penalty,
            },
            seed: self.seed.unwrap_or(defaults.seed),
        }
    }
}
