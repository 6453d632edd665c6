//! What an approximation costs: on a text, and on multiple-choice questions.

mod accuracy;
mod likelihoods;
mod perplexity;
mod questions;

pub use accuracy::{Accuracy, Answer, Score};
pub(crate) use likelihoods::likelihoods;
pub use perplexity::{Chunk, Perplexity};
pub(crate) use questions::{Question, read_questions};
