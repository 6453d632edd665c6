//! Replies with tool calls, in every family's markers.

use particle_engine::parse::{Dialect, Parser, Piece};
use rand::RngExt;
use rand::seq::IndexedRandom;
use serde_json::json;

use super::{fuzz, mutations};

/// Each also serves as the template that its dialect is told by.
const REPLIES: [&str; 9] = [
    r#"<think>so</think> Yes. <tool_call>{"name": "f", "arguments": {"a": "x\"é", "b": [1, {}]}}</tool_call>"#,
    r#"<|tool_call|>[{"name": "f", "arguments": {"a": "x"}}, {"name": "f", "arguments": {}}]"#,
    "<tool_call>\n<function=f>\n<parameter=a>\nx é\n</parameter>\n<parameter=b>\n[1]\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value><arg_key>b</arg_key><arg_value>[1]</arg_value></tool_call>",
    r#"<minimax:tool_call><invoke name="f"><parameter name="a">x</parameter></invoke></minimax:tool_call>"#,
    r#"<｜DSML｜tool_calls><｜DSML｜invoke name="f"><｜DSML｜parameter name="a" string="true">x</｜DSML｜parameter></｜DSML｜invoke></｜DSML｜tool_calls>"#,
    r#"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"a": "x"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"#,
    r#"<|channel>thought so<channel|><|tool_call>call:f{a:<|"|>x<|"|>,b:[1,{c:true}]}<tool_call|>"#,
    r#"<|channel|>analysis<|message|>so<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "x"}"#,
];

/// With neighbouring pieces of one kind joined.
fn parse<'a>(dialect: &Dialect, parts: impl Iterator<Item = &'a [char]>) -> Vec<Piece> {
    let parameters = json!({"properties": {"a": {"type": "string"}, "b": {"type": "array"}}});
    let mut parser =
        Parser::new(dialect, "", &[json!({"type": "function", "function": {"name": "f", "parameters": parameters}})]);
    let mut pieces = Vec::from_iter(parts.flat_map(|part| parser.push(&String::from_iter(part))));
    pieces.extend(parser.finish());
    pieces.dedup_by(|later, kept| match (later, kept) {
        (Piece::Reasoning(more), Piece::Reasoning(text))
        | (Piece::Content(more), Piece::Content(text))
        | (Piece::Arguments(more), Piece::Arguments(text)) => {
            *text += more;
            true
        }
        _ => false,
    });
    pieces
}

#[test]
fn tool_calls() {
    fuzz(2000, |random| {
        let reply = REPLIES.choose(random).unwrap();
        let dialect = Dialect::of(reply);
        let damaged =
            (0..random.random_range(0..4)).fold(reply.to_string(), |text, _| mutations::in_text(random, &text));
        let characters = Vec::from_iter(damaged.chars());
        let whole = parse(&dialect, [&characters[..]].into_iter());
        assert_eq!(parse(&dialect, characters.chunks(random.random_range(1..6))), whole, "{damaged}");
        whole.contains(&Piece::Call("f".into()))
    });
}
