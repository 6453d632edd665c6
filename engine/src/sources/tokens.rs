//! Fixed token IDs for workloads.

use std::path::Path;

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::{Error, Model, Result, read_text};

const MAX_FILE_BYTES: u64 = 256 << 20;
/// Tokens that the default stream stays on a topic, on average.
const TOPIC_RUN: u32 = 32;

/// Reads IDs separated by white space.
pub fn read(path: impl AsRef<Path>) -> Result<Vec<u32>> {
    let text = read_text(&path, MAX_FILE_BYTES)?;
    let words = (1..)
        .zip(text.lines())
        .flat_map(|(line, text): (usize, _)| text.split_whitespace().map(move |word| (line, word)));
    let fault = |line, word| {
        format!("line {line}: `{word:.40}` is not a token ID; IDs are whole numbers with white space between")
    };
    words.map(|(line, word)| word.parse().map_err(|_| Error::file(&path, fault(line, word)))).collect()
}

/// A generated model gives each run of this many IDs a topic of its own.
pub(crate) fn topic_size(vocabulary: usize) -> usize {
    (vocabulary / 256).max(16).min(vocabulary)
}

/// Seeded IDs that linger on one topic after another, which makes a generated model's routing about as cacheable as
/// a real model's on text. For a real model they are nonsense. A longer stream starts with the shorter one.
pub fn default_stream(model: &Model, len: usize) -> Vec<u32> {
    let vocabulary = model.config.shape.vocabulary;
    let size = topic_size(vocabulary);
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
    let mut topic = vocabulary / size / 2;
    let next = |_| {
        if rng.random_ratio(1, TOPIC_RUN) {
            topic = rng.random_range(0..vocabulary / size);
        }
        (topic * size + rng.random_range(0..size)) as u32
    };
    (0..len).map(next).collect()
}
