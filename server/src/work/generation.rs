//! One reply, a token at a time: from a row of logits to pieces of text.

use llguidance::Matcher;
use particle_engine::parse::{Parser, Piece};
use particle_engine::{Candidates, Draw, Output, Sampler, StopStrings, TextStream};

use crate::failure::{Failure, Outcome};
use crate::served::Served;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    Stop,
    Length,
    ToolCalls,
}

/// What only chats have.
pub struct Markup {
    pub parser: Parser,
    pub grammar: Option<Matcher>,
    pub most_calls: usize,
}

pub struct Generation {
    sampler: Sampler,
    stops: StopStrings,
    ignores_ends: bool,
    markup: Option<Markup>,
    stream: TextStream,
    is_first: bool,
    calls: usize,
    has_ended: bool,
}

impl Generation {
    pub fn new(sampler: Sampler, stops: StopStrings, ignores_ends: bool, markup: Option<Markup>) -> Generation {
        let stream = TextStream::default();
        Generation { sampler, stops, ignores_ends, markup, stream, is_first: true, calls: 0, has_ended: false }
    }

    /// The next draw, unless it needs the logits on the host.
    pub fn next_draw(&self) -> Option<Draw> {
        self.sampler.next_draw().filter(|_| self.markup.as_ref().is_none_or(|markup| markup.grammar.is_none()))
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn draw(&mut self, output: &Output, served: &Served, candidates: &mut Candidates) -> Outcome<u32> {
        let too_hard = |_| Failure::field("response_format", "the schema is too complex to be enforced on this reply");
        let mut grammar = self.markup.as_mut().and_then(|markup| markup.grammar.as_mut());
        let mask = grammar.as_mut().map(|grammar| grammar.compute_mask_or_eos()).transpose().map_err(too_hard)?;
        let mask = mask.as_ref().map(|mask| mask.as_slice());
        let token = match output.drawn.inspect(|_| self.sampler.skip_draw()) {
            Some(token) => token,
            None => self.sampler.sample_among(output.logits, mask, candidates).map_err(Failure::internal)?,
        };
        self.has_ended = served.ends.contains(&token) && (grammar.is_some() || !self.ignores_ends);
        if let Some(grammar) = grammar.filter(|_| !self.has_ended) {
            grammar.consume_token(token).map_err(too_hard)?;
        }
        Ok(token)
    }

    /// The pieces that the token just drawn settles.
    pub fn spell(&mut self, token: u32, served: &Served) -> Vec<Piece> {
        let mut bytes = if served.ends.contains(&token) { &[] } else { served.tokenizer.bytes(token) };
        if std::mem::take(&mut self.is_first) && self.markup.is_some() && served.tokenizer.adds_space() {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        let text = self.stream.push(bytes);
        let pieces = self.parse(text);
        self.cut(pieces)
    }

    /// The pieces that were held back, and why the reply has ended.
    pub fn finish(&mut self) -> (Vec<Piece>, Finish) {
        let text = std::mem::take(&mut self.stream).finish();
        let mut pieces = self.parse(text);
        pieces.extend(self.markup.iter_mut().flat_map(|markup| markup.parser.finish()));
        let mut pieces = self.cut(pieces);
        pieces.extend(Some(self.stops.finish()).filter(|text| !text.is_empty()).map(Piece::Content));
        let finish = match self.has_ended {
            false => Finish::Length,
            true if self.calls > 0 => Finish::ToolCalls,
            true => Finish::Stop,
        };
        (pieces, finish)
    }

    fn parse(&mut self, text: String) -> Vec<Piece> {
        match &mut self.markup {
            Some(markup) => markup.parser.push(&text),
            None => vec![Piece::Content(text)],
        }
    }

    /// Ends the reply at a stop string in its content, or at one call too many.
    fn cut(&mut self, pieces: Vec<Piece>) -> Vec<Piece> {
        let most_calls = self.markup.as_ref().map_or(0, |markup| markup.most_calls);
        let mut kept = Vec::new();
        for piece in pieces {
            self.calls += usize::from(matches!(piece, Piece::Call(_)));
            match piece {
                _ if self.stops.is_hit() || self.calls > most_calls => break,
                Piece::Content(text) => {
                    kept.extend(Some(self.stops.push(&text)).filter(|text| !text.is_empty()).map(Piece::Content));
                }
                other => kept.push(other),
            }
        }
        self.has_ended |= self.stops.is_hit() || self.calls > most_calls;
        kept
    }
}
