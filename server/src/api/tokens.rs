//! The tokenizer's own paths, in the forms of vLLM and llama.cpp, which lm-eval and other tools expect.

use serde_json::{Value, json};

use super::context::Context;
use super::fields::Fields;
use super::generating::check_tokens;
use crate::failure::{Failure, Outcome};
use crate::served::Served;

pub fn encode(text: &str, add_special_tokens: bool, served: &Served) -> Outcome<Vec<u32>> {
    let tokens = if add_special_tokens { served.tokenizer.encode(text) } else { served.tokenizer.encode_bare(text) };
    tokens.map_err(|cause| Failure::field("prompt", cause))
}

pub fn tokenize(mut fields: Fields, context: &Context) -> Outcome<Value> {
    fields.ignore(&["model"]);
    let (text, add_special_tokens): (String, _) = match fields.take("content")? {
        Some(text) => (text, fields.take("add_special")?.unwrap_or(false)),
        None => (fields.required("prompt")?, true),
    };
    let add_special_tokens = fields.take("add_special_tokens")?.unwrap_or(add_special_tokens);
    fields.finish()?;
    let tokens = encode(&text, add_special_tokens, &context.served)?;
    Ok(json!({"count": tokens.len(), "max_model_len": context.served.context, "tokens": tokens}))
}

pub fn detokenize(mut fields: Fields, context: &Context) -> Outcome<Value> {
    fields.ignore(&["model"]);
    let tokens: Vec<u32> = fields.required("tokens")?;
    fields.finish()?;
    check_tokens("tokens", &tokens, context.served.vocabulary)?;
    let text = context.served.prompt_text(&tokens);
    Ok(json!({"prompt": text, "content": text}))
}

pub fn tokenizer_info(served: &Served) -> Value {
    let framing = served.tokenizer.framing();
    let spell = |token: Option<u32>| token.map(|token| served.text(&[token]));
    json!({
        "bos_token": spell(framing.bos),
        "eos_token": spell(framing.eos),
        "pad_token": null,
        "add_bos_token": framing.add_bos,
        "chat_template": framing.template,
        "vocab_size": served.vocabulary,
    })
}
