//! Constrained replies: a Lark grammar over the reply's whole text, markers included, which `llguidance` enforces.

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use particle_engine::parse::{CallSyntax, Dialect, harmony};
use serde_json::{Value, json};

use crate::served::Served;

/// What a reply may be.
#[derive(Default)]
pub struct Form<'a> {
    pub answer: Answer<'a>,
    /// The tools that it may call, each with the schema of its arguments.
    pub tools: Vec<(&'a str, &'a Value)>,
    pub is_reasoning: bool,
}

#[derive(Clone, Copy, Default)]
pub enum Answer<'a> {
    #[default]
    Text,
    Json(&'a Value),
    /// It must call a tool.
    None,
}

impl Form<'_> {
    fn lark(&self, dialect: &Dialect) -> String {
        let syntax = dialect.calls.filter(|_| !self.tools.is_empty());
        let mut rules = String::from("TEXT: /(?s:.*)/\nSPACE: /[ \\n]{1,2}/\n");
        if let Some(syntax) = syntax {
            rules += &self.call_rules(syntax);
        }
        let opener = syntax.map_or(String::new(), |syntax| either(syntax.openers));
        let [answer_header, call_header] = match dialect.is_harmony {
            true => [quote(&[harmony::FINAL, harmony::MESSAGE].concat()), quote(harmony::COMMENTARY)],
            false => ["SPACE?".into(), "SPACE?".into()],
        };
        let mut options = Vec::from_iter(syntax.map(|_| format!("{call_header} {opener} call")));
        match self.answer {
            Answer::Text => return format!("start: (lead call)* TEXT\nlead[lazy]: TEXT {opener}\n{rules}"),
            Answer::Json(schema) => options.push(format!("{answer_header} {}", json_rule(schema))),
            Answer::None => {}
        }
        let (reasoning, closer) = match dialect.reasoning {
            _ if dialect.is_harmony => {
                (format!("({} thought {})?", quote(harmony::ANALYSIS), quote(harmony::NEXT)), harmony::END)
            }
            Some([_, closer]) if self.is_reasoning => ("thought".into(), closer),
            Some([opener, closer]) => (format!("(SPACE? {} thought)?", quote(opener)), closer),
            None => return format!("start: {}\n{rules}", options.join(" | ")),
        };
        format!("start: {reasoning} ({})\nthought[lazy]: TEXT {}\n{rules}", options.join(" | "), quote(closer))
    }

    /// The rule `call`, for what follows an opening marker.
    fn call_rules(&self, syntax: &CallSyntax) -> String {
        let call = |(name, schema): &(&str, &Value)| {
            let head = quote(&[syntax.before_name, name, syntax.after_name].concat());
            match syntax.after_json {
                Some("") => format!("{head} {}", json_rule(schema)),
                Some(tail) => format!("{head} {} {}", json_rule(schema), quote(tail)),
                None => format!("{head} TEXT"),
            }
        };
        format!("call: {}\n", Vec::from_iter(self.tools.iter().map(call)).join(" | "))
    }
}

fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

fn either(texts: &[&str]) -> String {
    format!("({})", Vec::from_iter(texts.iter().map(|text| quote(text))).join(" | "))
}

fn json_rule(schema: &Value) -> String {
    let mut schema = schema.clone();
    // Without a bound, a model that is denied its next word can write white space for ever.
    schema["x-guidance"] = json!({"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,24}"});
    format!("%json {schema}")
}

/// Compiles grammars. The vocabulary's trie is built for the first one.
#[derive(Default)]
pub struct Grammars(OnceLock<Result<ParserFactory, String>>);

impl Grammars {
    /// Every schema in `form` must be a JSON object.
    pub fn compile(&self, served: &Served, form: &Form) -> Result<Matcher, String> {
        let factory = self.0.get_or_init(|| factory(served)).as_ref()?;
        let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(form.lark(&served.dialect))));
        match matcher.compute_mask() {
            Ok(_) => Ok(matcher),
            // The rest shows places in the grammar, which the client has not seen.
            Err(cause) => {
                let cause = cause.to_string();
                let line = cause.lines().next().unwrap_or_default();
                Err(line.find("failed to compile").map_or(line, |start| &line[start..]).into())
            }
        }
    }
}

fn factory(served: &Served) -> Result<ParserFactory, String> {
    let &[end, ..] = &served.ends[..] else { return Err("the model has no token that ends a reply".into()) };
    // Control tokens stand for their spelling, as they do for the parser. Only those that end a reply are special.
    let spell = |id: u32| match served.tokenizer.bytes(id) {
        bytes if served.ends.contains(&id) => [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat(),
        [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
        bytes => bytes.into(),
    };
    let size = served.vocabulary as u32;
    let trie = TokTrie::from(&TokRxInfo::new(size, end), &Vec::from_iter((0..size).map(spell)));
    let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&served.ends)));
    let mut factory = ParserFactory::new_simple(&vocabulary).map_err(|cause| cause.to_string())?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(template: &str, form: &Form, text: &str) -> bool {
        let factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
        let grammar = TopLevelGrammar::from_lark(form.lark(&Dialect::of(template)));
        let mut matcher = Matcher::new(Ok(factory.create_parser(grammar).unwrap()));
        let is_allowed = |byte: u8| {
            matcher.compute_mask().is_ok_and(|mask| mask.is_allowed(byte.into()))
                && matcher.consume_token(byte.into()).is_ok()
        };
        text.bytes().all(is_allowed) && matcher.is_accepting().unwrap()
    }

    #[test]
    fn reasoning_is_free_and_answers_and_calls_follow_their_schemas() {
        let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
        let form = |answer| Form { answer, tools: vec![("f", &schema)], is_reasoning: false };
        let json = Answer::Json(&schema);
        let hermes = "</think><tool_call>";
        let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": JSON}\n</tool_call>";
        let analysis = "<|channel|>analysis<|message|>{ hm<|end|><|start|>assistant<|channel|>";
        let harmony_call = format!("{analysis}commentary to=functions.f <|constrain|>json<|message|>JSON");
        let cases = [
            ("", form(json), "JSON".into()),
            (hermes, form(json), "<think>\n{ hm\n</think>\n\nJSON".into()),
            (hermes, Form { is_reasoning: true, ..form(json) }, "hm</think>JSON".into()),
            (hermes, form(json), call.into()),
            (hermes, form(Answer::None), format!("<think>hm</think>\n{call}")),
            (hermes, form(Answer::Text), format!("Well <tool> \n{call}\n{call} so")),
            (harmony::COMMENTARY, form(json), format!("{analysis}final<|message|>JSON")),
            (harmony::COMMENTARY, form(Answer::None), harmony_call.clone()),
            (harmony::COMMENTARY, form(Answer::Text), harmony_call),
        ];
        for (template, form, text) in cases {
            assert!(allows(template, &form, &text.replace("JSON", "{\"n\": 1}")), "{text}");
            assert!(!allows(template, &form, &text.replace("JSON", "{\"n\": true}")), "{text}");
        }
        assert!(!allows(hermes, &form(Answer::None), "No."));
        assert!(allows("<arg_key>", &form(Answer::None), "<tool_call>f<arg_key>n</arg_key>"));
    }
}
