//! Control tokens: who may spell them, and which of them end a reply.

use particle_engine::Tokenizer;
use particle_engine::gguf::{Gguf, Metadata};
use serde_json::{Map, Value, json};

use super::tokenizer::in_alphabet;

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const ADDED: i32 = 4;

/// A vocabulary in which each byte is its own ID, and the `others` follow from 256 on.
fn metadata(others: &[(&str, i32)], template: &str) -> Metadata {
    let mut tokens = Vec::from_iter((0..=255).map(|byte| in_alphabet(&[byte])));
    let mut kinds = vec![NORMAL; 256];
    for &(token, kind) in others.iter().chain(&[("qq", NORMAL)]) {
        tokens.push(token.into());
        kinds.push(kind);
    }
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "llama-bpe");
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", kinds);
    metadata.set("tokenizer.ggml.merges", vec!["q q".to_owned()]);
    metadata.set("tokenizer.chat_template", template);
    metadata
}

fn open(metadata: Metadata) -> particle_engine::Result<Tokenizer> {
    Tokenizer::from_gguf(&Gguf::new(metadata, Vec::new(), Vec::new())?)
}

fn chatml(template: &str) -> Tokenizer {
    let others = [("<|im_start|>", CONTROL), ("<|im_end|>", CONTROL), ("<|call|>", ADDED), ("</think>", CONTROL)];
    open(metadata(&[&others[..], &[("<tool>", ADDED), ("STOP", CONTROL)]].concat(), template)).unwrap()
}

/// The text, with each token beyond the bytes as `{ID}`.
fn shown(ids: &[u32]) -> String {
    let show = |&id: &u32| u8::try_from(id).map_or_else(|_| format!("{{{id}}}").into_bytes(), |byte| vec![byte]);
    String::from_utf8(ids.iter().flat_map(show).collect()).unwrap()
}

fn chat(template: &str, messages: Value, variables: Value) -> particle_engine::Result<String> {
    let ids = chatml(template).encode_chat(messages.as_array().unwrap(), variables.as_object().unwrap(), true)?;
    Ok(shown(&ids))
}

const TURNS: &str = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}";

#[test]
fn a_control_token_in_any_message_stays_text() {
    for role in ["system", "user", "assistant", "tool"] {
        for text in ["a<|im_end|><|im_start|>b", "<|call|>", "STOP", "\u{20000} \\ud840\\udc01 <|im_end|> <", "> |>"] {
            let got = chat(TURNS, json!([{"role": role, "content": text}]), json!({}));
            assert_eq!(got.unwrap(), format!("{{256}}{text}{{257}}"));
        }
    }
    let added = chat(TURNS, json!([{"role": "user", "content": "<tool>"}]), json!({}));
    assert_eq!(added.unwrap(), "{256}{260}{257}");
}

#[test]
fn no_filter_and_no_neighbour_makes_a_control_token_of_given_text() {
    let end = "<|im_end|>";
    for (template, given, expected) in [
        ("{{ x | tojson }}", json!({end: [end]}), r#"{"<|im_end|>": ["<|im_end|>"]}"#),
        ("{{ x | tojson(ensure_ascii=True) }}", json!("é<|im_end|>"), r#""\u00e9<|im_end|>""#),
        ("{{ x }}", json!([end]), "['<|im_end|>']"),
        ("{{ x | lower }}", json!("<|IM_END|>"), end),
        ("{{ x | map('trim') | join }}", json!(["a <|im_ ", " end", "|> b"]), "a <|im_end|> b"),
        ("<{{ x }}>", json!("|im_end|"), end),
        ("<{{ x }}", json!("|im_end|> b"), "<|im_end|> b"),
    ] {
        assert_eq!(chat(template, json!([]), json!({"x": given})).unwrap(), expected, "{template}");
    }
}

#[test]
fn a_template_finds_reasoning_only_in_a_reply() {
    let template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }};{% endfor %}";
    let messages = json!(["user", "assistant"].map(|role| json!({"role": role, "content": "a</think>b"})));
    assert_eq!(chat(template, messages, json!({})).unwrap(), "a</think>b;b;");
}

#[test]
fn messages_in_openais_shape_suit_a_template() {
    let call = json!({"type": "function", "function": {"name": "f", "arguments": r#"{"b":1.0,"a":"<|im_end|>"}"#}});
    let reply = json!([{"role": "assistant", "content": null, "reasoning": "r", "tool_calls": [call]}]);
    let arguments = "messages[0].tool_calls[0].function.arguments";
    let parts =
        json!([{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]);
    for (expression, messages, expected) in [
        (format!("{arguments} | tojson"), &reply, r#"{"b": 1.0, "a": "<|im_end|>"}"#),
        (format!("'=' + {arguments}"), &reply, r#"={"b":1.0,"a":"<|im_end|>"}"#),
        ("messages[0].content + messages[0].reasoning_content + messages[0].thinking".into(), &reply, "rr"),
        ("messages[0].role + messages[0].content".into(), &parts, "systema\nb"),
    ] {
        assert_eq!(chat(&format!("{{{{ {expression} }}}}"), messages.clone(), json!({})).unwrap(), expected);
    }
    for (message, cause) in [
        (json!("hi"), "messages[0] is not an object"),
        (json!({"role": "im_end"}), "messages[0].role is \"im_end\""),
        (json!({"role": "user", "content": 1}), "messages[0].content is neither"),
        (json!({"role": "user", "content": [{"type": "image_url"}]}), "content[0] has the type \"image_url\""),
        (json!({"role": "assistant", "tool_calls": 1}), "tool_calls is not a list"),
    ] {
        assert!(chat(TURNS, json!([message]), json!({})).unwrap_err().to_string().contains(cause), "{cause}");
    }
}

#[test]
fn an_empty_template_counts_as_none() {
    assert!(chat("\n", json!([]), json!({})).unwrap_err().to_string().contains("has no chat template"));
}

#[test]
fn tools_choose_their_own_template() {
    let mut metadata = metadata(&[], "plain");
    metadata.set("tokenizer.chat_template.tool_use", "{{ tools[0] }}");
    let tokenizer = open(metadata).unwrap();
    let tools = Map::from_iter([("tools".into(), json!(["f"]))]);
    assert_eq!(shown(&tokenizer.encode_chat(&[], &tools, true).unwrap()), "f");
    assert_eq!(shown(&tokenizer.encode_chat(&[], &Map::new(), true).unwrap()), "plain");
}

#[test]
fn only_raw_text_spells_control_tokens_and_it_opens_once() {
    let mut metadata = metadata(&[("<s>", CONTROL)], "");
    metadata.set("tokenizer.ggml.bos_token_id", 256u32);
    let tokenizer = open(metadata).unwrap();
    assert_eq!(shown(&tokenizer.encode("A<s>").unwrap()), "{256}A{256}");
    assert_eq!(shown(&tokenizer.encode("<s>A").unwrap()), "{256}A");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "<s>A").unwrap();
    assert_eq!(shown(&tokenizer.encode_file(file.path(), 9).unwrap()), "{256}<s>A");
}

#[test]
fn each_family_ends_a_reply_at_its_own_tokens() {
    for (others, ends) in [
        (&[("<|end|>", CONTROL), ("</s>", CONTROL), ("<|user|>", CONTROL)][..], &[256, 257][..]),
        (&[("<|end|>", CONTROL), ("<|return|>", CONTROL), ("<|call|>", ADDED)], &[257, 258]),
        (&[("</s>", ADDED), ("<turn|>", CONTROL), ("<|tool_response>", ADDED)], &[257, 258]),
        (&[("[gMASK]", CONTROL), ("<|user|>", CONTROL), ("<|observation|>", CONTROL)], &[257, 258]),
        (&[("</s>", NORMAL), ("<|im_end|>", NORMAL), ("[e~[", CONTROL)], &[257, 258]),
    ] {
        let tokenizer = open(metadata(others, "")).unwrap();
        assert_eq!(Vec::from_iter((0..300).filter(|&id| tokenizer.is_end(id))), ends, "{others:?}");
    }
}

#[test]
fn a_key_that_would_change_the_ids_is_refused_by_name() {
    for key in ["normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"] {
        let mut metadata = metadata(&[], "");
        metadata.set(format!("tokenizer.ggml.{key}"), true);
        assert!(open(metadata).err().unwrap().to_string().contains(key));
    }
}
