//! A cursor over text of which more may come.

use crate::text::generate::before_partial;

/// Why reading cannot go on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Halt {
    Unfinished,
    Malformed,
}

pub type Read<T = ()> = Result<T, Halt>;

pub struct Scan<'a> {
    pub rest: &'a str,
}

impl<'a> Scan<'a> {
    /// Passes over white space and `literal`, if that comes next.
    pub fn eat(&mut self, literal: &str) -> Read<bool> {
        let text = self.rest.trim_start();
        match text.strip_prefix(literal) {
            Some(rest) => self.rest = rest,
            None if literal.starts_with(text) => return Err(Halt::Unfinished),
            None => return Ok(false),
        }
        Ok(true)
    }

    pub fn expect(&mut self, literal: &str) -> Read {
        self.eat(literal)?.then_some(()).ok_or(Halt::Malformed)
    }

    /// The text before `marker`, which it passes over too.
    pub fn until(&mut self, marker: &str) -> Read<&'a str> {
        let (text, outcome) = self.so_far(marker);
        outcome.map(|()| text)
    }

    /// Like [`Scan::until`], but without the marker it gives the text that is sure to lie before it.
    pub fn so_far(&mut self, marker: &str) -> (&'a str, Read) {
        let Some((text, rest)) = self.rest.split_once(marker) else {
            return (before_partial(self.rest, marker), Err(Halt::Unfinished));
        };
        self.rest = rest;
        (text, Ok(()))
    }

    /// The text before the first of `delimiters`, without white space around it.
    pub fn word(&mut self, delimiters: &[char]) -> Read<&'a str> {
        let (word, rest) = self.rest.split_at(self.rest.find(delimiters).ok_or(Halt::Unfinished)?);
        self.rest = rest;
        Ok(word.trim())
    }

    /// The text of a JSON value, or as much of it as there is. Only its brackets and quotes are looked at.
    pub fn json(&mut self) -> (&'a str, Read) {
        let text = self.rest.trim_start();
        let mut depth = 0usize;
        let mut is_quoted = false;
        let mut is_escaped = false;
        for (at, byte) in text.bytes().enumerate() {
            let mut end = at + 1;
            match byte {
                _ if is_escaped => is_escaped = false,
                b'\\' if is_quoted => is_escaped = true,
                b'"' => is_quoted = !is_quoted,
                _ if is_quoted => {}
                b',' | b'}' | b']' if depth == 0 => end = at,
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth -= 1,
                _ => continue,
            }
            if depth == 0 && !is_quoted {
                self.rest = &text[end..];
                return (&text[..end], if end > 0 { Ok(()) } else { Err(Halt::Malformed) });
            }
        }
        (text, Err(Halt::Unfinished))
    }

    pub fn json_string(&mut self) -> Read<String> {
        // Before anything is passed over, or how much that is would depend on how much has come.
        if self.rest.trim_start().starts_with(|first| first != '"') {
            return Err(Halt::Malformed);
        }
        let (text, outcome) = self.json();
        outcome.and_then(|()| serde_json::from_str(text).map_err(|_| Halt::Malformed))
    }
}
