//! Log-probabilities in the two forms that the API has. They are written straight to text, as there may be millions.

use particle_engine::Logprobs;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::served::Served;

/// A run of tokens with their log-probabilities.
#[derive(Default)]
pub struct Scores {
    /// The first token of an echoed prompt, which has none.
    pub unscored: Option<u32>,
    pub scored: Vec<Logprobs>,
}

pub struct Written<'a> {
    pub scores: &'a Scores,
    pub served: &'a Served,
    pub is_chat: bool,
    /// The characters of text before the first token.
    pub offset: usize,
}

/// Writes a list without building it.
struct List<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for List<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// Alternatives by their text. Of two that are spelled alike, the likelier stays.
struct Alternatives(Vec<(String, f32)>);

impl Serialize for Alternatives {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let is_new = |&(at, (text, _)): &(usize, &(String, f32))| self.0[..at].iter().all(|(other, _)| other != text);
        serializer.collect_map(self.0.iter().enumerate().filter(is_new).map(|(_, (text, logprob))| (text, logprob)))
    }
}

#[derive(Serialize)]
struct ChatToken<'a> {
    token: String,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatToken<'a>>>,
}

impl Scores {
    fn tokens(&self) -> impl Iterator<Item = u32> + Clone {
        self.unscored.into_iter().chain(self.scored.iter().map(|score| score.token))
    }

    pub fn characters(&self, served: &Served) -> usize {
        self.tokens().map(|token| characters(token, served)).sum()
    }
}

fn characters(token: u32, served: &Served) -> usize {
    let is_continuation = |byte: u8| byte & 0xc0 == 0x80;
    served.tokenizer.bytes(token).iter().filter(|&&byte| !is_continuation(byte)).count()
}

impl Written<'_> {
    /// A token that is only a part of a character is spelled in bytes.
    fn spell(&self, token: u32) -> String {
        let bytes = self.served.tokenizer.bytes(token);
        str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), String::from)
    }

    fn chat_token(&self, (token, logprob): (u32, f32)) -> ChatToken<'_> {
        ChatToken { token: self.spell(token), logprob, bytes: self.served.tokenizer.bytes(token), top_logprobs: None }
    }
}

impl Serialize for Written<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Written { scores, served, .. } = *self;
        let mut map = serializer.serialize_map(None)?;
        if self.is_chat {
            let content = scores.scored.iter().filter(|score| !served.ends.contains(&score.token)).map(|score| {
                let top_logprobs = Some(score.top.iter().map(|&top| self.chat_token(top)).collect());
                ChatToken { top_logprobs, ..self.chat_token((score.token, score.logprob)) }
            });
            map.serialize_entry("content", &List(content))?;
            map.serialize_entry("refusal", &())?;
            return map.end();
        }
        let all = scores.unscored.map(|_| None).into_iter().chain(scores.scored.iter().map(Some));
        let alternatives = |score: &Logprobs| {
            let all = score.top.iter().copied().chain([(score.token, score.logprob)]);
            Alternatives(all.map(|(token, logprob)| (self.spell(token), logprob)).collect())
        };
        let offsets =
            scores.tokens().scan(self.offset, |at, token| Some(std::mem::replace(at, *at + characters(token, served))));
        map.serialize_entry("tokens", &List(scores.tokens().map(|token| self.spell(token))))?;
        map.serialize_entry("token_logprobs", &List(all.clone().map(|score| score.map(|score| score.logprob))))?;
        map.serialize_entry("top_logprobs", &List(all.map(|score| score.map(alternatives))))?;
        map.serialize_entry("text_offset", &List(offsets))?;
        map.end()
    }
}
