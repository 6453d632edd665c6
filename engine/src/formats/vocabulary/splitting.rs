//! How byte-level vocabularies cut text into words, by the name in `tokenizer.ggml.pre`.

pub use bitcannon::regexes::GPT2;
use bitcannon::regexes::{CL100K, DEEPSEEK_CJK, DEEPSEEK_NUM, KIMI_K2, O200K, QWEN35, TEKKEN};

/// What the `Digits` step of a `tokenizer.json` does.
pub const DIGIT: &str = r"\p{N}";
const QWEN: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Ling's spelling of [`QWEN`].
const LING: &str =
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+";
/// With line breaks as they are, and not as escapes, which is how `tokenizers` recognises it.
const DEEPSEEK_V3: &str = concat!(
    r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"##,
    "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
);
/// The letters that have a case. Those that NFC would change are escaped.
const DEEPSEEK_LETTERS: &str = concat!(
    "\\s?[A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿǄ-ʓʕ-ʯͰ-ͳͶͷͻ-ͽͿΆΈ-ΊΌΎ-ΡΣ-ϵϷ-ҁҊ-ԯԱ-ՖႠ-ჅᎠ-Ᏽᏸ-ᏽᲐ-ᲺᲽ-Ჿᴀ-ᴫᵫ-ᵷᵹ-ᶚḀ-ἕἘ-Ἕἠ-ὅὈ-Ὅ",
    "ὐ-ὗὙὛὝὟ-\u{1f7d}ᾀ-ᾴᾶ-ᾼ\u{1fbe}ῂ-ῄῆ-ῌῐ-\u{1fd3}ῖ-\u{1fdb}ῠ-Ῥῲ-ῴῶ-ῼℂℇℊ-ℓℕℙ-ℝℤ\u{2126}ℨ\u{212a}-ℭ",
    "ℯ-ℴℹℼ-ℿⅅ-ⅉⅎↃↄⰀ-ⱻⱾ-ⳤⳫ-ⳮⳲⳳꙀ-ꙭꚀ-ꚛꜢ-ꝯꝱ-ꞇꞋ-ꞎꭰ-ꮿﬀ-ﬆﬓ-ﬗＡ-Ｚａ-ｚ\u{10400}-\u{1044f}\u{104b0}-\u{104d3}",
    "\u{104d8}-\u{104fb}\u{10c80}-\u{10cb2}\u{10cc0}-\u{10cf2}\u{118a0}-\u{118df}\u{1e900}-\u{1e943}]+",
);
const DEEPSEEK_PUNCTUATION: &str = "\\s?[!-/:-~！-／：-～‘-‟\u{3000}-。]+";
const DEEPSEEK_HAN: &str = "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+";
const LINE_BREAK: &str = "[\r\n]";
const THREE_DIGITS: &str = "[0-9][0-9][0-9]";

/// `tokenizers` recognises each of these by its text and runs it as SIMD code, with no regex engine.
pub const NATIVE: [&str; 10] =
    [GPT2, CL100K, QWEN, QWEN35, O200K, TEKKEN, KIMI_K2, DEEPSEEK_NUM, DEEPSEEK_CJK, DEEPSEEK_V3];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Splitting {
    /// Each cuts the words of the one before at both ends of its matches.
    pub patterns: &'static [&'static str],
    /// Text is first brought to Unicode normal form C.
    pub nfc: bool,
    /// A word that is in the vocabulary is one token, whatever the merges would make of it.
    pub whole_words: bool,
}

const fn by(patterns: &'static [&'static str]) -> Splitting {
    Splitting { patterns, nfc: false, whole_words: false }
}

/// The name under which llama.cpp splits the words of a file that names no way.
pub const FALLBACK: &str = "default";

/// `convert` writes the first name of a row.
pub const KNOWN: [(&[&str], Splitting); 17] = [
    (&["gpt-2", "phi-2", "jais", "gigachat", "mellum", "exaone4", "trillion", "granite-docling"], by(&[GPT2])),
    (&["olmo", "mpt"], Splitting { nfc: true, ..by(&[GPT2]) }),
    (&["smollm", "refact", "starcoder", "codeshell", "command-r"], by(&[DIGIT, GPT2])),
    (&["llama-bpe", "llama3", "llama-v3", "falcon3", "glm4", "glm5"], Splitting { whole_words: true, ..by(&[CL100K]) }),
    (&["dbrx", "smaug-bpe", "chatglm-bpe"], by(&[CL100K])),
    (&["qwen2", "deepseek-r1-qwen", "bailingmoe", "bailingmoe2", "llada-moe"], Splitting { nfc: true, ..by(&[QWEN]) }),
    (&["qwen35"], by(&[QWEN35])),
    (&["stablelm2", "hunyuan", "grok-2"], by(&[QWEN])),
    (&["gpt-4o", "llama4"], Splitting { whole_words: true, ..by(&[O200K]) }),
    (&["minimax-m2"], Splitting { nfc: true, ..by(&[O200K]) }),
    (&["tekken", "pixtral"], Splitting { whole_words: true, ..by(&[TEKKEN]) }),
    (&["kimi-k2"], Splitting { whole_words: true, ..by(&[KIMI_K2]) }),
    (&["deepseek-v3", "joyai-llm", "hunyuan-dense"], by(&[DEEPSEEK_NUM, DEEPSEEK_CJK, DEEPSEEK_V3])),
    (&["deepseek-llm"], by(&[LINE_BREAK, DEEPSEEK_LETTERS, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_HAN, DIGIT])),
    (&["deepseek-coder"], by(&[LINE_BREAK, r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_HAN, DIGIT])),
    (&["falcon"], by(&[r"[\p{P}$+<=>^~|`]+", GPT2, THREE_DIGITS])),
    (&[FALLBACK], by(&[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", THREE_DIGITS])),
];

impl Splitting {
    pub fn named(name: &str) -> Option<Self> {
        KNOWN.iter().find(|(names, _)| names.contains(&name)).map(|row| row.1)
    }

    /// The known way that cuts by `patterns`, however they spell line breaks.
    pub fn cutting_by(patterns: &[&str]) -> Option<Self> {
        let spelling = |pattern: &&str| pattern.replace('\r', r"\r").replace('\n', r"\n").replace(LING, QWEN);
        let mut known = KNOWN.iter().map(|row| row.1);
        known.find(|way| way.patterns.iter().map(spelling).eq(patterns.iter().map(spelling)))
    }

    /// The name of this way, or else of one with the same patterns.
    pub fn name(self) -> &'static str {
        let alike = KNOWN.iter().filter(|row| row.1.patterns == self.patterns);
        alike.min_by_key(|row| row.1 != self).map_or(FALLBACK, |row| row.0[0])
    }
}
