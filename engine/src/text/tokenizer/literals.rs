//! What comes before merging: finding the tokens that a text spells out, and normalizing the text between them.

use std::borrow::Cow;

use aho_corasick::{AhoCorasick, MatchKind};
use unicode_normalization::{UnicodeNormalization, is_nfc};

use crate::formats::vocabulary::table::{Kind, Matching, Prefix, SPACE, Scheme, Vocabulary};

/// Which spellings of a control token become that token.
#[derive(Clone, Copy, PartialEq)]
pub enum Controls {
    All,
    None,
    /// Those that this character does not interrupt. It is then dropped.
    Unmarked(char),
}

pub enum Part<T> {
    Token(u32),
    Text(T),
}

pub struct Literals {
    scheme: Scheme,
    matching: Matching,
    as_given: Finder,
    when_normalized: Finder,
}

struct Finder {
    spellings: AhoCorasick,
    /// One for each spelling.
    tokens: Vec<(u32, Kind)>,
}

impl Literals {
    /// `is_merged` tells whether some merge makes a token.
    pub fn new(vocabulary: &Vocabulary, is_merged: impl Fn(u32) -> bool) -> tokenizers::Result<Self> {
        let Vocabulary { tokens, kinds, scheme, matching, .. } = vocabulary;
        let spelling = |id: u32| tokens[id as usize].as_str();
        // An added run of spaces that no merge builds has to be found in the text.
        let is_unbuilt_run = |id| {
            *scheme == Scheme::Pieces(Prefix::None)
                && spelling(id).trim_start_matches(SPACE).is_empty()
                && !is_merged(id)
        };
        let literals =
            (0..).zip(kinds.iter().copied()).filter(|&(id, kind)| kind.is_literal() && !spelling(id).is_empty());
        let (late, early): (Vec<_>, Vec<_>) =
            literals.partition(|&(id, _)| matching.normalized.contains(&id) || is_unbuilt_run(id));
        let mut builder = AhoCorasick::builder();
        builder.match_kind(MatchKind::LeftmostLongest);
        let as_given = builder.build(early.iter().map(|&(id, _)| spelling(id)))?;
        let when_normalized =
            builder.build(late.iter().map(|&(id, _)| normalized(*scheme, spelling(id)).into_owned()))?;
        Ok(Self {
            scheme: *scheme,
            matching: matching.clone(),
            as_given: Finder { spellings: as_given, tokens: early },
            when_normalized: Finder { spellings: when_normalized, tokens: late },
        })
    }

    /// Tokens, and between them text that is ready to merge.
    pub fn split(&self, text: &str, controls: Controls) -> Vec<Part<String>> {
        let mut parts = Vec::new();
        for part in self.cut(&self.as_given, text, controls) {
            let text = match part {
                Part::Text(text) => normalized(self.scheme, text),
                Part::Token(id) => {
                    parts.push(Part::Token(id));
                    continue;
                }
            };
            for part in self.cut(&self.when_normalized, &text, controls) {
                parts.push(match part {
                    Part::Token(id) => Part::Token(id),
                    Part::Text(text) => Part::Text(self.finished(text, controls, parts.is_empty())),
                });
            }
        }
        parts
    }

    fn cut<'a>(&self, finder: &Finder, text: &'a str, controls: Controls) -> Vec<Part<&'a str>> {
        let Matching { lstrip, rstrip, single_word, .. } = &self.matching;
        let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
        let mut parts = Vec::new();
        let mut done = 0;
        for found in finder.spellings.find_iter(text) {
            let (id, kind) = finder.tokens[found.pattern()];
            let before = &text[..found.start()];
            let after = &text[found.end()..];
            let is_inside_word = single_word.contains(&id) && (before.ends_with(is_word) || after.starts_with(is_word));
            if is_inside_word || controls == Controls::None && kind.is_control() {
                continue;
            }
            let between = before.get(done..).unwrap_or_default();
            let between = if lstrip.contains(&id) { between.trim_end() } else { between };
            parts.extend((!between.is_empty()).then_some(Part::Text(between)));
            parts.push(Part::Token(id));
            done = text.len() - if rstrip.contains(&id) { after.trim_start() } else { after }.len();
        }
        parts.extend((done < text.len()).then(|| Part::Text(&text[done..])));
        parts
    }

    /// Without marks, and after Hugging Face's `Metaspace` step.
    fn finished(&self, text: &str, controls: Controls, is_first: bool) -> String {
        let text = if let Controls::Unmarked(mark) = controls { text.replace(mark, "") } else { text.into() };
        let Scheme::Pieces(prefix @ (Prefix::First | Prefix::Always)) = self.scheme else { return text };
        let needs_space = (is_first || prefix == Prefix::Always) && !text.starts_with([' ', '▁']);
        [if needs_space { SPACE } else { "" }, &text.replace(' ', SPACE)].concat()
    }
}

/// What the `normalizer` of a `tokenizer.json` makes of `text`.
pub fn normalized(scheme: Scheme, text: &str) -> Cow<'_, str> {
    match scheme {
        Scheme::Bytes(splitting) if splitting.nfc && !is_nfc(text) => Cow::Owned(text.nfc().collect()),
        Scheme::Pieces(Prefix::None) => Cow::Owned(text.replace(' ', SPACE)),
        Scheme::Pieces(Prefix::Every) => Cow::Owned([SPACE, &text.replace(' ', SPACE)].concat()),
        _ => Cow::Borrowed(text),
    }
}
