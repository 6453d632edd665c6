//! Follows a reply from one marker to the next.

use std::sync::Arc;

use serde_json::Value;

use super::calls::Reader;
use super::dialect::{CallSyntax, Dialect, harmony};
use super::scan::{Halt, Scan};
use crate::text::generate::before_partial;

/// A part of a reply, without its markers.
#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// The start of a call to the tool of this name.
    Call(String),
    /// More of the JSON of the last call's arguments.
    Arguments(String),
}

#[derive(Clone, Copy)]
enum State {
    /// Reasoning may yet begin.
    Start,
    /// In the header of a Harmony message.
    Header,
    Reasoning,
    Content,
    Calls {
        syntax: &'static CallSyntax,
        opener: &'static str,
    },
}

/// Gives the same reasoning, content and calls however the text is cut. What does not parse as a call is content.
#[derive(Clone)]
pub struct Parser {
    dialect: Dialect,
    tools: Arc<[Value]>,
    state: State,
    unread: String,
    /// White space that follows a marker is dropped.
    is_after_marker: bool,
    /// For each call since the last opening marker, how many bytes of its arguments have been given out.
    given: Vec<usize>,
    pieces: Vec<Piece>,
}

impl Parser {
    /// For the reply to a prompt that ends so. Calls are looked for only if there are `tools`, in OpenAI's form.
    pub fn new(dialect: &Dialect, prompt_ending: &str, tools: &[Value]) -> Parser {
        let state = match dialect {
            Dialect { is_harmony: true, .. } => State::Header,
            _ if dialect.is_reasoning_after(prompt_ending) => State::Reasoning,
            _ => State::Start,
        };
        Parser {
            dialect: Dialect { calls: dialect.calls.filter(|_| !tools.is_empty()), ..*dialect },
            tools: tools.into(),
            state,
            unread: String::new(),
            is_after_marker: matches!(state, State::Reasoning),
            given: Vec::new(),
            pieces: Vec::new(),
        }
    }

    /// The pieces that `text` settles.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.unread += text;
        while self.advance(false) {}
        std::mem::take(&mut self.pieces)
    }

    /// The pieces that were held back, now that no more text comes.
    pub fn finish(&mut self) -> Vec<Piece> {
        while self.advance(true) {}
        std::mem::take(&mut self.pieces)
    }

    /// Reads what it can in the current state, and returns whether that has ended.
    fn advance(&mut self, is_last: bool) -> bool {
        let Dialect { reasoning, calls, is_harmony, .. } = self.dialect;
        match self.state {
            State::Start => self.start(is_last),
            State::Header => self.header(is_last),
            State::Calls { syntax, opener } => self.calls(syntax, opener, is_last),
            State::Reasoning | State::Content if is_harmony => {
                self.text_until(&[harmony::END], is_last).inspect(|_| self.state = State::Header).is_some()
            }
            State::Reasoning => {
                let closer = reasoning.map(|[_, closer]| closer);
                self.text_until(closer.as_slice(), is_last).inspect(|_| self.state = State::Content).is_some()
            }
            State::Content => {
                let opener = self.text_until(calls.map_or(&[], |syntax| syntax.openers), is_last);
                calls.zip(opener).inspect(|&(syntax, opener)| self.state = State::Calls { syntax, opener }).is_some()
            }
        }
    }

    fn start(&mut self, is_last: bool) -> bool {
        let mut scan = Scan { rest: &self.unread };
        match self.dialect.reasoning.map(|[opener, _]| scan.eat(opener)) {
            Some(Err(_)) if !is_last => return false,
            Some(Ok(true)) => {
                self.unread = scan.rest.into();
                self.is_after_marker = true;
                self.state = State::Reasoning;
            }
            _ => self.state = State::Content,
        }
        true
    }

    fn header(&mut self, is_last: bool) -> bool {
        let Some((header, message)) = self.unread.split_once(harmony::MESSAGE) else {
            // A reply that has no header at all is not lost.
            let is_bare = is_last && !self.unread.contains("<|");
            self.state = if is_bare { State::Content } else { State::Header };
            return is_bare;
        };
        let recipient = self.dialect.calls.and_then(|syntax| Some((syntax, header.find(syntax.openers[0])?)));
        let (state, rest) = match recipient {
            Some((syntax, at)) => (State::Calls { syntax, opener: "" }, &self.unread[at + syntax.openers[0].len()..]),
            None if header.contains(harmony::ANALYSIS) => (State::Reasoning, message),
            None => (State::Content, message),
        };
        self.state = state;
        self.unread = rest.into();
        true
    }

    /// Gives out the text before the first of `markers`, and returns that marker if it has come.
    fn text_until(&mut self, markers: &[&'static str], is_last: bool) -> Option<&'static str> {
        let text = if self.is_after_marker { self.unread.trim_start() } else { &self.unread };
        let found = markers.iter().filter_map(|&marker| Some((text.find(marker)?, marker))).min();
        let certain = || markers.iter().map(|marker| before_partial(text, marker).trim_end()).min_by_key(|it| it.len());
        let (given, rest) = match found {
            Some((at, marker)) => (text[..at].trim_end(), &text[at + marker.len()..]),
            None if is_last => (text, ""),
            None => text.split_at(certain().unwrap_or(text).len()),
        };
        if !given.is_empty() {
            let kind = if matches!(self.state, State::Reasoning) { Piece::Reasoning } else { Piece::Content };
            self.pieces.push(kind(given.into()));
        }
        self.is_after_marker = found.is_some() || self.is_after_marker && given.is_empty();
        self.unread = rest.into();
        found.map(|(_, marker)| marker)
    }

    fn calls(&mut self, syntax: &CallSyntax, opener: &str, is_last: bool) -> bool {
        let mut reader = Reader::new(&self.unread, &self.tools);
        let outcome = reader.read(syntax);
        for (index, call) in reader.calls.into_iter().enumerate() {
            if index == self.given.len() {
                self.pieces.push(Piece::Call(call.name));
                self.given.push(0);
            }
            if let Some(more) = call.arguments.get(self.given[index]..).filter(|more| !more.is_empty()) {
                self.pieces.push(Piece::Arguments(more.into()));
                self.given[index] = call.arguments.len();
            }
        }
        if outcome == Err(Halt::Unfinished) && !is_last {
            return false;
        }
        if self.given.is_empty() {
            self.pieces.push(Piece::Content(opener.into()));
            self.is_after_marker = false;
        } else {
            self.unread = if outcome == Err(Halt::Unfinished) { String::new() } else { reader.scan.rest.into() };
            self.given.clear();
        }
        self.state = State::Content;
        true
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The reasoning, the content, and each call's name and arguments, which must not depend on how `text` is cut.
    fn parse(template: &str, prompt_ending: &str, text: &str) -> Value {
        let properties = json!({"s": {"type": "string"}, "n": {"type": "array"}, "b": {"type": "boolean"}});
        let tools = [json!({"function": {"name": "f", "parameters": {"properties": properties}}})];
        let characters = Vec::from_iter(text.chars());
        let results = [1, 2, 3, 7, text.len()].map(|size| {
            let mut parser = Parser::new(&Dialect::of(template), prompt_ending, &tools);
            let mut pieces = Vec::from_iter(characters.chunks(size).flat_map(|it| parser.push(&String::from_iter(it))));
            pieces.extend(parser.finish());
            let mut parts = vec![String::new(); 2];
            for piece in pieces {
                match piece {
                    Piece::Reasoning(text) => parts[0] += &text,
                    Piece::Content(text) => parts[1] += &text,
                    Piece::Call(name) => parts.extend([name, String::new()]),
                    Piece::Arguments(text) => *parts.last_mut().unwrap() += &text,
                }
            }
            parts
        });
        assert!(results.iter().all(|parts| *parts == results[0]), "{results:#?}");
        let value =
            |(at, part): (usize, &String)| serde_json::from_str(part).ok().filter(|_| at > 2).unwrap_or(json!(part));
        results[0].iter().enumerate().map(value).collect()
    }

    #[test]
    fn what_follows_a_key_without_quotes_is_kept_whole() {
        let parts = parse("<tool_call>", "", r#"<tool_call>{"name": "f", {"s": "x"}}"#);
        assert_eq!(parts, json!(["", r#"{"s": "x"}}"#, "f", ""]));
    }

    #[test]
    fn every_familys_calls_give_the_same_json() {
        let replies = [
            "<think>\nR\n</think>\n\nC\n<tool_call>\n{\"name\": \"f\", \"arguments\": JSON}\n</tool_call>\n\
             <tool_call>\n{\"arguments\": \"{}\", \"name\": \"g\"}\n</tool_call>",
            "<think>R</think>C<|tool_call|>[{\"arguments\": JSON, \"name\": \"f\"}, {\"name\": \"g\"}]",
            "<think>R</think>C\n\n<tool_call>\n<function=f>\n<parameter=s>\nTEXT\n</parameter>\n<parameter=n>\nLIST\n\
             </parameter>\n<parameter=b>\nTrue\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n\
             </function>\n</tool_call>",
            "\n<think>R</think>\nC\n<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>TEXT</arg_value><arg_key>n</arg_key>\
             <arg_value>LIST</arg_value><arg_key>b</arg_key><arg_value>true</arg_value></tool_call><tool_call>g</tool_call>",
            "<think>R</think>C\n<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"s\">TEXT</parameter>\n\
             <parameter name=\"n\">LIST</parameter>\n<parameter name=\"b\">true</parameter>\n</invoke>\n\
             <invoke name=\"g\">\n</invoke>\n</minimax:tool_call>",
            "<think>R</think>C<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>JSON<｜tool▁call▁end｜>\n\
             <｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            "<think>R</think>C\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\">\n\
             <｜DSML｜parameter name=\"s\" string=\"true\">TEXT</｜DSML｜parameter>\n\
             <｜DSML｜parameter name=\"n\" string=\"false\">LIST</｜DSML｜parameter>\n\
             <｜DSML｜parameter name=\"b\" string=\"false\">true</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
             <｜DSML｜invoke name=\"g\">\n\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
            "<|channel>thought\nR\n<channel|>C<|tool_call>call:f{b:true,n:[1,{k:<|\"|>v<|\"|>}],s:<|\"|>TEXT<|\"|>}\
             <tool_call|><|tool_call>call:g{}<tool_call|>",
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>commentary<|message|>C<|end|>\
             <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>JSON<|end|>\
             <|start|>assistant to=functions.g<|channel|>commentary json<|message|>{}",
        ];
        let text = " \"é\\}\n\n</tool_call> 1\n";
        let arguments = json!({"s": text, "n": [1, {"k": "v"}], "b": true});
        for reply in replies {
            let whole = reply.replace("JSON", &arguments.to_string()).replace("LIST", &arguments["n"].to_string());
            let parsed = parse(reply, "", &whole.replace("TEXT", text));
            assert_eq!(parsed, json!(["R", "C", "f", arguments, "g", {}]), "{reply}");
        }
    }

    #[test]
    fn what_is_not_a_call_stays_content() {
        let template = "<think></think><tool_call>";
        for text in ["a<tool_call> is a tag ", "<tool_call>{\"na", " <thin", "a <think>b</think>", "<tool_call>{}"] {
            assert_eq!(parse(template, "", text), json!(["", text]));
        }
        assert_eq!(parse(template, "assistant\n<think>\n", "R\n</think>\n\nC"), json!(["R", "C"]));
        assert_eq!(parse(template, "", "<tool_call>{\"name\":\"f\",\"arguments\":{\"s"), json!(["", "", "f", "{\"s"]));
    }

    #[test]
    fn the_schema_says_which_bare_values_are_strings() {
        let reply =
            "<tool_call>f<arg_key>s</arg_key><arg_value>12</arg_value><arg_key>x</arg_key><arg_value>12</arg_value>";
        assert_eq!(parse(reply, "", &format!("{reply}</tool_call>")), json!(["", "", "f", {"s": "12", "x": 12}]));
    }
}
