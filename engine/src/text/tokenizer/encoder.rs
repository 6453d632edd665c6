//! Encodes a text with only the part of the vocabulary that it could use.
//!
//! The `tokenizers` crate takes most of a second to build its tables for 262,144 words. But merging only ever forms
//! tokens that the text contains, so tables for those few give the same IDs.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use foldhash::{HashMap, HashSet};
use tokenizers::EncodeOptions;

use super::literals::{Controls, Literals, Part};
use super::pipeline;
use crate::formats::vocabulary::table::{Kind, SPACE, Scheme, Vocabulary};

/// Longer texts use so much of a vocabulary that finding their part saves little.
const SHORT_TEXT: usize = 64 << 10;
/// Tables for this many texts cost about what those of the whole vocabulary do, which then serve all others.
const SHORT_TEXTS: usize = 64;
/// A token counts as contained if each run of this many of its bytes is.
const WINDOW: usize = 8;

pub struct Encoder {
    /// Without its merges.
    vocabulary: Vocabulary,
    literals: Literals,
    /// In order of rank: the two halves, then the token that they make.
    merges: Vec<[u32; 3]>,
    /// The bytes of token `id` are `bytes[starts[id]..starts[id + 1]]`.
    bytes: Vec<u8>,
    starts: Vec<usize>,
    /// Whether a byte has a token. One that has none may be dropped, and its neighbours then merge across it.
    has_token: [bool; 256],
    /// Texts that may still get tables of their own.
    texts_left: AtomicUsize,
    whole: OnceLock<tokenizers::Result<tokenizers::Tokenizer>>,
}

impl Encoder {
    pub fn new(mut vocabulary: Vocabulary) -> tokenizers::Result<Encoder> {
        let (mut bytes, mut starts, mut has_token) = (Vec::new(), vec![0], [false; 256]);
        for id in 0..vocabulary.tokens.len() {
            vocabulary.push_bytes(id, &mut bytes);
            if let (&[byte], Kind::Normal | Kind::Byte) = (&bytes[starts[id]..], vocabulary.kinds[id]) {
                has_token[usize::from(byte)] = true;
            }
            starts.push(bytes.len());
        }
        let merges = by_ids(&std::mem::take(&mut vocabulary.merges), &vocabulary.tokens)?;
        let spell = |id: u32| &bytes[starts[id as usize]..starts[id as usize + 1]];
        let joins_bytes = |&[left, right, both]: &[u32; 3]| spell(both).strip_prefix(spell(left)) == Some(spell(right));
        let texts_left = AtomicUsize::new(if merges.iter().all(joins_bytes) { SHORT_TEXTS } else { 0 });
        let literals = {
            let is_literal = |id: &u32| vocabulary.kinds[*id as usize].is_literal();
            let merged: HashSet<u32> = merges.iter().map(|merge| merge[2]).filter(is_literal).collect();
            Literals::new(&vocabulary, |id| merged.contains(&id))?
        };
        Ok(Encoder { vocabulary, literals, merges, bytes, starts, has_token, texts_left, whole: OnceLock::new() })
    }

    pub fn bytes(&self, id: usize) -> &[u8] {
        match self.starts.get(id..id + 2) {
            Some(&[start, end]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    /// The spellings of the control tokens.
    pub fn controls(&self) -> impl Iterator<Item = &str> {
        let Vocabulary { tokens, kinds, .. } = &self.vocabulary;
        tokens.iter().zip(kinds).filter(|(_, kind)| kind.is_control()).map(|(token, _)| token.as_str())
    }

    pub fn encode(&self, text: &str, controls: Controls) -> tokenizers::Result<Vec<u32>> {
        let parts = self.literals.split(text, controls);
        let plain =
            parts.iter().filter_map(|part| if let Part::Text(text) = part { Some(text.as_str()) } else { None });
        let text = match self.vocabulary.scheme {
            Scheme::Pieces(_) => String::from_iter(plain).replace(SPACE, " "),
            Scheme::Bytes(_) => String::from_iter(plain),
        };
        let take_turn = || self.texts_left.try_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1));
        let is_short = text.len() <= SHORT_TEXT && text.bytes().all(|byte| self.has_token[usize::from(byte)]);
        if self.whole.get().is_none() && is_short && take_turn().is_ok() {
            return ids(&self.tables(&self.usable_in(&text))?, &parts);
        }
        let whole = self.whole.get_or_init(|| self.tables(&vec![true; self.vocabulary.tokens.len()]));
        ids(whole.as_ref().map_err(ToString::to_string)?, &parts)
    }

    /// From now on, every text uses the tables of the whole vocabulary.
    pub fn expect_many(&self) {
        self.texts_left.store(0, Ordering::Relaxed);
    }

    /// Whether a token could reach from the character `before` into `after`. It may err towards yes.
    pub fn may_join(&self, before: char, after: char) -> bool {
        let before = before.to_string().into_bytes();
        let after = after.to_string().into_bytes();
        let spans = |token: &[u8], at: usize| {
            token[..at].iter().rev().zip(before.iter().rev()).all(|(a, b)| a == b)
                && token[at..].iter().zip(&after).all(|(a, b)| a == b)
        };
        let mut tokens = (0..self.vocabulary.tokens.len()).map(|id| self.bytes(id));
        before.iter().chain(&after).any(|&byte| !self.has_token[usize::from(byte)])
            || tokens.any(|token| (1..token.len()).any(|at| spans(token, at)))
    }

    /// For each token, whether encoding `text` could form it. It may err towards yes.
    fn usable_in(&self, text: &str) -> Vec<bool> {
        let runs: HashSet<&[u8]> = (2..=WINDOW).flat_map(|len| text.as_bytes().windows(len)).collect();
        let is_contained = |id| {
            let bytes = self.bytes(id);
            bytes.len() < 2 || bytes.windows(bytes.len().min(WINDOW)).all(|run| runs.contains(run))
        };
        let kinds = self.vocabulary.kinds.iter().enumerate();
        kinds.map(|(id, &kind)| kind != Kind::Normal || is_contained(id)).collect()
    }

    fn tables(&self, usable: &[bool]) -> tokenizers::Result<tokenizers::Tokenizer> {
        let Vocabulary { tokens, kinds, .. } = &self.vocabulary;
        // No merge and no whole word may make a control token out of plain text.
        let ids = Vec::from_iter((0..usable.len()).filter(|&id| usable[id] && kinds[id] != Kind::Control));
        let takes_part = |&id: &u32| usable[id as usize] && !kinds[id as usize].is_control();
        let merges = if self.merges.is_empty() {
            self.vocabulary.implied_merges(&ids)
        } else {
            let merges = self.merges.iter().filter(|merge| merge.iter().all(takes_part));
            merges.map(|&[left, right, _]| (tokens[left as usize].clone(), tokens[right as usize].clone())).collect()
        };
        pipeline::build(&self.vocabulary, &ids, merges)
    }
}

fn by_ids(merges: &[(String, String)], tokens: &[String]) -> tokenizers::Result<Vec<[u32; 3]>> {
    if merges.is_empty() {
        return Ok(Vec::new());
    }
    // In reverse, so that the first of two equal spellings wins.
    let ids: HashMap<&str, u32> = tokens.iter().map(String::as_str).zip(0..tokens.len() as u32).rev().collect();
    let id = |token: &str| ids.get(token).copied().ok_or_else(|| format!("a merge needs {token:?}, which is no token"));
    merges.iter().map(|(left, right)| Ok([id(left)?, id(right)?, id(&[left.as_str(), right].concat())?])).collect()
}

fn ids(tables: &tokenizers::Tokenizer, parts: &[Part<String>]) -> tokenizers::Result<Vec<u32>> {
    let mut tokens = Vec::new();
    for part in parts {
        match part {
            Part::Token(id) => tokens.push((*id).into()),
            Part::Text(text) => tables.encode_into(text, &EncodeOptions::no_specials(), &mut tokens)?,
        }
    }
    Ok(tokens.into_iter().map(|token| token.id()).collect())
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::formats::vocabulary::splitting::KNOWN;
    use crate::formats::vocabulary::table::{Framing, Matching, Prefix};

    pub const SCHEMES: [Scheme; 6] = [
        Scheme::Pieces(Prefix::None),
        Scheme::Pieces(Prefix::First),
        Scheme::Pieces(Prefix::Always),
        Scheme::Pieces(Prefix::Every),
        Scheme::Bytes(KNOWN[0].1),
        Scheme::Bytes(KNOWN[3].1),
    ];

    /// Grows tokens from a few letters by joining the pairs that `joins` pick. Byte-level ones lack the letter `c`.
    pub fn vocabulary(scheme: Scheme, joins: &[(usize, usize)], scored: bool) -> Vocabulary {
        let is_pieces = matches!(scheme, Scheme::Pieces(_));
        let letters = if is_pieces { ["▁", "a", "b", "é"].as_slice() } else { &["Ġ", "a", "b", "Ã", "©"] };
        let mut tokens = Vec::from_iter(letters.iter().map(ToString::to_string));
        let mut merges = Vec::new();
        for &(left, right) in joins {
            let left = tokens[left % tokens.len()].clone();
            let right = tokens[right % tokens.len().min(8)].clone();
            tokens.extend(Some(format!("{left}{right}")).filter(|both| !tokens.contains(both)));
            merges.push((left, right));
        }
        let mut kinds = vec![Kind::Normal; tokens.len()];
        let bytes = (0..=255).filter(|_| is_pieces).map(|byte| (format!("<0x{byte:02X}>"), Kind::Byte));
        for (token, kind) in bytes.chain([("bab".into(), Kind::Control)]) {
            tokens.push(token);
            kinds.push(kind);
        }
        let scores = (0..tokens.len()).map(|id| -((id * 7 % 11) as f32)).collect();
        merges.retain(|_| !(scored && is_pieces));
        Vocabulary { tokens, kinds, merges, scores, scheme, matching: Matching::default(), framing: Framing::default() }
    }

    proptest! {
        #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_texts_own_tables_give_the_ids_of_the_whole_vocabulary(
            scheme in prop::sample::select(&SCHEMES[..]),
            joins in prop::collection::vec((0..1000usize, 0..1000usize), 1..200),
            scored: bool,
            texts in prop::collection::vec("[ ab]{0,30}|[ abé]{0,30}|[ ▁abcé]{0,12}", 4),
        ) {
            let encoder = Encoder::new(vocabulary(scheme, &joins, scored)).unwrap();
            let whole = encoder.tables(&vec![true; encoder.vocabulary.tokens.len()]).unwrap();
            for text in texts {
                let parts = encoder.literals.split(&text, Controls::All);
                prop_assert_eq!(encoder.encode(&text, Controls::All).unwrap(), ids(&whole, &parts).unwrap(), "{:?}", text);
            }
        }
    }

    #[test]
    fn the_whole_vocabulary_is_built_only_after_many_texts() {
        let encoder = Encoder::new(vocabulary(SCHEMES[0], &[(1, 2), (2, 1)], false)).unwrap();
        assert_eq!(encoder.usable_in("ab")[4..6], [true, false]);
        for count in 1..=SHORT_TEXTS + 1 {
            assert_eq!(encoder.encode("ab", Controls::All).unwrap(), [4]);
            assert_eq!(encoder.whole.get().is_some(), count > SHORT_TEXTS);
        }
    }
}
