//! The first tokens of a file, for the price of its first bytes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::Tokenizer;
use super::literals::normalized;
use crate::files::decode;
use crate::formats::vocabulary::table::Scheme;
use crate::{Error, Result, Size};

const MAX_BYTES: usize = 256 << 20;
/// The first read allows this many bytes for a token. Each later one doubles what has been read.
const BYTES_PER_TOKEN: usize = 6;
const MIN_BYTES: usize = 256;
/// Each place that is tried as a cut costs a pass over the vocabulary.
const CUTS_TRIED: usize = 64;

impl Tokenizer {
    /// The first `count` IDs that [`Tokenizer::encode_text`] gives for a text file, or all of them if there are fewer.
    /// A byte-order mark is dropped, and CRLF reads as LF.
    pub fn encode_file(&self, path: &Path, count: usize) -> Result<Vec<u32>> {
        let mut file = File::open(path).map_err(|cause| Error::io(path, cause))?;
        let mut bytes = Vec::new();
        while bytes.len() < MAX_BYTES {
            let wanted = count.saturating_mul(BYTES_PER_TOKEN).max(2 * bytes.len()).clamp(MIN_BYTES, MAX_BYTES);
            let more = (wanted - bytes.len()) as u64;
            (&mut file).take(more).read_to_end(&mut bytes).map_err(|cause| Error::io(path, cause))?;
            let is_whole = bytes.len() < wanted;
            let text = decode(if is_whole { &bytes } else { whole_characters(&bytes) }, path)?.replace("\r\n", "\n");
            // A cut must be judged by the characters that merging will see.
            let text = if let Scheme::Bytes(_) = self.scheme { normalized(self.scheme, &text) } else { text.into() };
            let Some(end) = (if is_whole { Some(text.len()) } else { self.last_cut(&text) }) else { continue };
            let mut ids = self.encode_text(&text[..end])?;
            if is_whole || ids.len() >= count {
                ids.truncate(count);
                return Ok(ids);
            }
        }
        Err(Error::file(path, format!("is larger than the limit of {}", Size(MAX_BYTES as u64))))
    }

    /// A late place in `text` such that nothing after it can change the tokens before it.
    fn last_cut(&self, text: &str) -> Option<usize> {
        let pairs = text.char_indices().rev().zip(text.chars().rev().skip(1));
        let mut cuts = pairs.filter(|&((_, after), before)| ends_word(before, after)).take(CUTS_TRIED);
        cuts.find(|&((_, after), before)| !self.encoder.may_join(before, after)).map(|((at, _), _)| at)
    }
}

/// Whether every splitting pattern ends a word between these two, and does so at the end of a text too.
fn ends_word(before: char, after: char) -> bool {
    match after {
        ' ' => !before.is_whitespace() && before != '▁',
        '\'' | '_' => false,
        '\n' | '，' | '。' | '、' => before.is_alphanumeric(),
        _ => after.is_ascii_punctuation() && before.is_alphanumeric(),
    }
}

/// Without the last character, which a read may have cut in two.
fn whole_characters(bytes: &[u8]) -> &[u8] {
    let is_continuation = |byte: &u8| byte & 0xc0 == 0x80;
    &bytes[..bytes.iter().rposition(|byte| !is_continuation(byte)).unwrap_or(bytes.len())]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::super::encoder::tests::{SCHEMES, vocabulary};
    use super::*;

    proptest! {
        #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_files_first_ids_are_those_of_its_whole_text(
            scheme in prop::sample::select(&SCHEMES[..]),
            joins in prop::collection::vec((0..1000usize, 0..1000usize), 1..60),
            scored: bool,
            text in "[ ab]{900}|[ abé\n,]{900}|[ ▁abcé]{900}|a{900}",
            count in 0..500usize,
        ) {
            let tokenizer = Tokenizer::new(vocabulary(scheme, &joins, scored), Path::new("")).unwrap();
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
            let whole = tokenizer.encode_text(&text).unwrap();
            prop_assert_eq!(tokenizer.encode_file(file.path(), count).unwrap(), &whole[..count.min(whole.len())]);
            if let Some(cut) = tokenizer.last_cut(&text) {
                prop_assert!(whole.starts_with(&tokenizer.encode_text(&text[..cut]).unwrap()));
            }
        }
    }
}
