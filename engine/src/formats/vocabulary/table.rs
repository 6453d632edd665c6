//! A vocabulary in one spelling, whichever file it came from.

use std::collections::BTreeSet;

use super::splitting::Splitting;

pub const MAX_TOKENS: usize = 1 << 21;

/// What SentencePiece writes for a space.
pub const SPACE: &str = "▁";

/// A token's role, numbered as in `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    Added = 4,
    Unused = 5,
    Byte = 6,
}

impl Kind {
    pub fn from_number(number: i32) -> Self {
        let special = [Self::Unknown, Self::Control, Self::Added, Self::Unused, Self::Byte];
        special.into_iter().find(|&kind| kind as i32 == number).unwrap_or(Self::Normal)
    }

    /// Whether the token is found in text by its spelling, before any merge.
    pub fn is_literal(self) -> bool {
        self.is_control() || self == Self::Added
    }

    /// Whether only a template or raw text may spell the token.
    pub fn is_control(self) -> bool {
        matches!(self, Self::Unknown | Self::Control)
    }
}

/// Where a space is put in front of the text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Prefix {
    None,
    /// At the start, unless a space is there.
    First,
    /// At the start and after each literal token, unless a space is there.
    Always,
    /// At the start and after each literal token, even before a space.
    Every,
}

/// The literal tokens that have each of the options of Hugging Face's `AddedToken`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Matching {
    /// They take in the white space before them.
    pub lstrip: BTreeSet<u32>,
    /// They take in the white space after them.
    pub rstrip: BTreeSet<u32>,
    /// They are not found inside a word.
    pub single_word: BTreeSet<u32>,
    /// They are looked for after the others, in normalized text.
    pub normalized: BTreeSet<u32>,
}

impl Matching {
    pub fn by_name(&mut self) -> [(&'static str, &mut BTreeSet<u32>); 4] {
        let Self { lstrip, rstrip, single_word, normalized } = self;
        [("lstrip", lstrip), ("rstrip", rstrip), ("single_word", single_word), ("normalized", normalized)]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scheme {
    /// Words are merged from bytes, which tokens spell in GPT-2's alphabet.
    Bytes(Splitting),
    /// Text is merged from characters, with `▁` for a space and `<0xNN>` for the bytes of an unknown character.
    Pieces(Prefix),
}

/// What goes around text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Framing {
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    /// Further tokens that end a reply.
    pub ends: Vec<u32>,
    pub add_bos: bool,
    pub template: Option<String>,
    /// Stands in for `template` when there are tools.
    pub tool_template: Option<String>,
}

impl Framing {
    /// This framing, with what it lacks taken from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            bos: self.bos.or(other.bos),
            eos: self.eos.or(other.eos),
            ends: self.ends.into_iter().chain(other.ends).chain(other.eos).collect(),
            add_bos: self.add_bos,
            tool_template: if self.template.is_some() { self.tool_template } else { other.tool_template },
            template: self.template.or(other.template),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Vocabulary {
    pub tokens: Vec<String>,
    /// One for each token.
    pub kinds: Vec<Kind>,
    /// In order of rank.
    pub merges: Vec<(String, String)>,
    /// One for each token, where there are no merges.
    pub scores: Vec<f32>,
    pub scheme: Scheme,
    pub matching: Matching,
    pub framing: Framing,
}

impl Vocabulary {
    /// Appends the bytes that token `id` stands for.
    pub fn push_bytes(&self, id: usize, out: &mut Vec<u8>) {
        let token = &self.tokens[id];
        match (self.kinds[id], self.scheme) {
            (Kind::Unused, _) => {}
            (Kind::Byte, _) => out.extend(byte_value(token)),
            (Kind::Normal, Scheme::Bytes(_)) => out.extend(from_alphabet(token).as_deref().unwrap_or(token.as_bytes())),
            (Kind::Normal | Kind::Added, Scheme::Pieces(_)) => {
                for (index, part) in token.split('▁').enumerate() {
                    out.extend((index > 0).then_some(b' '));
                    out.extend(part.as_bytes());
                }
            }
            _ => out.extend(token.as_bytes()),
        }
    }

    fn bytes(&self, id: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.push_bytes(id, &mut bytes);
        bytes
    }

    /// Whether `other` means the same by token `id`. Converters name padding as they please.
    pub fn agrees(&self, other: &Self, id: usize) -> bool {
        let is_padding = other.kinds[id] == Kind::Unused && self.kinds[id] != Kind::Normal;
        self.tokens[id] == other.tokens[id] || is_padding || self.bytes(id) == other.bytes(id)
    }

    /// Brings a vocabulary of pieces to SentencePiece's spelling. Converters mislabel byte tokens, write added
    /// runs of `▁` as spaces, and may put ordinary tokens through GPT-2's alphabet.
    pub fn respell_pieces(&mut self) {
        let starting = |first| self.tokens.iter().filter(|token| token.starts_with(first)).count();
        let in_alphabet = starting('Ġ') > starting('▁');
        let respell = |token: &mut String, ordinary: bool| {
            if in_alphabet
                && ordinary
                && let Some(Ok(text)) = from_alphabet(token).map(String::from_utf8)
            {
                *token = text;
            }
            if token.contains(' ') {
                *token = token.replace(' ', SPACE);
            }
        };
        for (token, kind) in self.tokens.iter_mut().zip(&mut self.kinds) {
            match kind {
                _ if byte_value(token).is_some() => *kind = Kind::Byte,
                Kind::Normal => respell(token, true),
                Kind::Added if token.trim_matches(' ').is_empty() => respell(token, false),
                _ => {}
            }
        }
        for (left, right) in &mut self.merges {
            respell(left, true);
            respell(right, true);
        }
    }

    /// SentencePiece joins whichever two neighbours spell the best-scoring piece. As merges among the tokens `ids`,
    /// that is every way to cut each piece in two, in the order of its score.
    pub fn implied_merges(&self, ids: &[usize]) -> Vec<(String, String)> {
        let is_scored_piece = |id: &usize| self.kinds[*id] == Kind::Normal && !self.scores.is_empty();
        let mut ids = Vec::from_iter(ids.iter().copied().filter(is_scored_piece));
        ids.sort_by(|&a, &b| self.scores[b].total_cmp(&self.scores[a]));
        let pieces = || ids.iter().map(|&id| self.tokens[id].as_str());
        let known: foldhash::HashSet<&str> = pieces().collect();
        let cuts = pieces().flat_map(|piece| piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at)));
        let cuts = cuts.filter(|(left, right)| known.contains(left) && known.contains(right));
        cuts.map(|(left, right)| (left.into(), right.into())).collect()
    }
}

/// The byte that `<0xNN>` names.
pub fn byte_value(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Undoes GPT-2's alphabet, in which printable Latin-1 stands for itself and the other bytes count up from U+0100.
pub fn from_alphabet(token: &str) -> Option<Vec<u8>> {
    let byte = |letter: char| match u32::from(letter) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    };
    token.chars().map(byte).collect()
}

/// The halves of a merge written as `LEFT RIGHT`.
pub fn split_merge(merge: &str) -> Option<(String, String)> {
    let (at, _) = merge.char_indices().skip(1).find(|&(_, letter)| letter == ' ')?;
    Some((merge[..at].into(), merge[at + 1..].into()))
}
