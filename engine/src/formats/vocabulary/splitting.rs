//! How byte-level vocabularies cut text into words, by the name in `tokenizer.ggml.pre`.

pub use bitcannon::regexes::GPT2;
use bitcannon::regexes::{CL100K, O200K, TEKKEN};

/// `tokenizers` recognises each of these patterns by its text and runs it as SIMD code, with no regex engine.
const QWEN: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Splitting {
    pub pattern: &'static str,
    /// Each digit is cut off before the pattern applies.
    pub digits: bool,
    /// Text is first brought to Unicode normal form C.
    pub nfc: bool,
    /// A word that is in the vocabulary is one token, whatever the merges would make of it.
    pub whole_words: bool,
}

const fn by(pattern: &'static str) -> Splitting {
    Splitting { pattern, digits: false, nfc: false, whole_words: false }
}

/// `convert` writes the first name of a row.
pub const KNOWN: [(&[&str], Splitting); 9] = [
    (&["gpt-2", "default", "phi-2", "jais"], by(GPT2)),
    (&["olmo", "mpt"], Splitting { nfc: true, ..by(GPT2) }),
    (&["smollm", "refact", "starcoder", "codeshell", "command-r"], Splitting { digits: true, ..by(GPT2) }),
    (&["llama-bpe", "llama3", "llama-v3"], Splitting { whole_words: true, ..by(CL100K) }),
    (&["dbrx", "smaug-bpe", "glm4"], by(CL100K)),
    (&["qwen2", "deepseek-r1-qwen", "bailingmoe", "bailingmoe2"], Splitting { nfc: true, ..by(QWEN) }),
    (&["stablelm2"], by(QWEN)),
    (&["gpt-4o", "llama4"], Splitting { whole_words: true, ..by(O200K) }),
    (&["tekken"], Splitting { whole_words: true, ..by(TEKKEN) }),
];

impl Splitting {
    pub fn named(name: &str) -> Option<Self> {
        KNOWN.iter().find(|(names, _)| names.contains(&name)).map(|row| row.1)
    }

    pub fn name(self) -> &'static str {
        KNOWN.iter().find(|row| row.1 == self).map_or("default", |row| row.0[0])
    }
}
