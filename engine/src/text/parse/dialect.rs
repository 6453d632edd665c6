//! The markers that each family puts around reasoning and tool calls.

/// The markers of gpt-oss, whose reply is a series of messages with headers.
pub mod harmony {
    pub const ANALYSIS: &str = "<|channel|>analysis";
    pub const FINAL: &str = "<|channel|>final";
    pub const COMMENTARY: &str = "<|channel|>commentary";
    pub const MESSAGE: &str = "<|message|>";
    pub const END: &str = "<|end|>";
    pub const NEXT: &str = "<|start|>assistant";
}

/// How calls are written after their opening marker.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Body {
    /// `{"name": …, "arguments": …}`, or a list of those.
    Json,
    /// `<function=f><parameter=key>`
    QwenXml,
    /// `f<arg_key>key</arg_key><arg_value>`
    Glm,
    /// `<invoke name="f"><parameter name="key">`, with this before the name of each tag.
    Invoke(&'static str),
    /// A name and a JSON object between DeepSeek's markers.
    DeepSeek,
    /// `call:f{key:<|"|>text<|"|>}`
    Gemma,
    Harmony,
}

/// One call is `opener`, `before_name`, the name, `after_name`, the arguments, and `closer`.
#[derive(Debug)]
pub struct CallSyntax {
    /// A template that holds this text uses this syntax.
    sign: &'static str,
    pub(super) body: Body,
    /// The usual one first.
    pub openers: &'static [&'static str],
    pub before_name: &'static str,
    pub after_name: &'static str,
    /// What follows the arguments if they are JSON, and `None` if they are not.
    pub after_json: Option<&'static str>,
    pub(super) closer: &'static str,
}

const HERMES: CallSyntax = CallSyntax {
    sign: "<tool_call>",
    body: Body::Json,
    openers: &["<tool_call>"],
    before_name: "\n{\"name\": \"",
    after_name: "\", \"arguments\": ",
    after_json: Some("}\n</tool_call>"),
    closer: "</tool_call>",
};
const DEEPSEEK: CallSyntax = CallSyntax {
    sign: "<｜tool▁calls▁begin｜>",
    body: Body::DeepSeek,
    openers: &["<｜tool▁calls▁begin｜>"],
    before_name: "<｜tool▁call▁begin｜>",
    after_name: "<｜tool▁sep｜>",
    after_json: Some("<｜tool▁call▁end｜><｜tool▁calls▁end｜>"),
    closer: "<｜tool▁calls▁end｜>",
};
const DSML: CallSyntax = CallSyntax {
    sign: "｜DSML｜",
    body: Body::Invoke("｜DSML｜"),
    openers: &["<｜DSML｜tool_calls>"],
    before_name: "\n<｜DSML｜invoke name=\"",
    after_name: "\">",
    after_json: None,
    closer: "</｜DSML｜tool_calls>",
};

/// The first whose sign a template holds is the template's.
const SYNTAXES: &[CallSyntax] = &[
    CallSyntax {
        sign: harmony::COMMENTARY,
        body: Body::Harmony,
        openers: &[" to=functions."],
        before_name: "",
        after_name: " <|constrain|>json<|message|>",
        after_json: Some(""),
        closer: "",
    },
    CallSyntax {
        sign: "<|tool_call>",
        body: Body::Gemma,
        openers: &["<|tool_call>"],
        before_name: "call:",
        after_name: "{",
        after_json: None,
        closer: "<tool_call|>",
    },
    CallSyntax {
        sign: "<minimax:tool_call>",
        body: Body::Invoke(""),
        openers: &["<minimax:tool_call>"],
        before_name: "\n<invoke name=\"",
        closer: "</minimax:tool_call>",
        ..DSML
    },
    CallSyntax {
        sign: "function_calls>",
        openers: &["<｜DSML｜function_calls>"],
        closer: "</｜DSML｜function_calls>",
        ..DSML
    },
    DSML,
    DEEPSEEK,
    CallSyntax { sign: "<arg_key>", body: Body::Glm, before_name: "", after_name: "", after_json: None, ..HERMES },
    CallSyntax {
        sign: "<function=",
        body: Body::QwenXml,
        before_name: "\n<function=",
        after_name: ">",
        after_json: None,
        ..HERMES
    },
    HERMES,
    // Granite 3, which is asked for the first marker and often writes the second.
    CallSyntax {
        sign: "<|tool_call|>",
        openers: &["<|tool_call|>", "<tool_call>"],
        before_name: "[{\"name\": \"",
        after_json: Some("}]"),
        ..HERMES
    },
];

/// How a model marks up its replies. The default has no markers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dialect {
    /// What opens and what closes reasoning.
    pub reasoning: Option<[&'static str; 2]>,
    pub calls: Option<&'static CallSyntax>,
    pub is_harmony: bool,
}

impl Dialect {
    /// The dialect that the source of a chat template writes.
    pub fn of(template: &str) -> Dialect {
        let has_signs = |syntax: &&CallSyntax| match syntax.body {
            Body::Invoke(prefix) => template.contains(syntax.sign) && template.contains(prefix),
            Body::QwenXml => template.contains(syntax.sign) && template.contains(HERMES.sign),
            // MiniMax M3 puts tags of its own between the same markers.
            Body::Json => template.contains(syntax.sign) && !template.contains("<invoke"),
            _ => template.contains(syntax.sign),
        };
        let calls = SYNTAXES.iter().find(has_signs);
        let pairs = [["<|channel>thought", "<channel|>"], ["<think>", "</think>"]];
        Dialect {
            reasoning: pairs.into_iter().find(|[_, closer]| template.contains(closer)),
            calls,
            is_harmony: calls.is_some_and(|syntax| syntax.body == Body::Harmony),
        }
    }

    /// Whether a prompt with this ending has opened the reasoning itself.
    pub fn is_reasoning_after(&self, prompt_ending: &str) -> bool {
        self.reasoning.is_some_and(|[opener, _]| prompt_ending.trim_end().ends_with(opener))
    }
}
