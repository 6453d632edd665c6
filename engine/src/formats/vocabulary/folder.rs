//! The vocabulary in a Hugging Face folder: `tokenizer.json`, and the files beside it that frame text.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::steps;
use super::table::{Framing, Kind, MAX_TOKENS, Matching, Scheme, Vocabulary, byte_value, split_merge};
use crate::{Error, Result, read_text};

const MAX_FILE: u64 = 256 << 20;

#[derive(Deserialize)]
struct File<Model> {
    #[serde(default)]
    added_tokens: Vec<Added>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    model: Model,
}

#[derive(Deserialize)]
struct Added {
    id: u32,
    content: String,
    special: bool,
    /// Those of [`Matching`].
    #[serde(flatten)]
    options: Value,
}

#[derive(Deserialize)]
struct Tagged {
    r#type: String,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, u32>,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    dropout: Option<f64>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    #[serde(default)]
    fuse_unk: bool,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Pair(String, String),
    Joined(String),
}

fn parse<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path, MAX_FILE)?).map_err(|error| Error::file(path, error.to_string()))
}

/// The JSON in `path`, or null if there is no such file.
pub fn optional_json(path: &Path) -> Result<Value> {
    if path.exists() { parse(path) } else { Ok(Value::Null) }
}

/// Reads the vocabulary, and pads it to `size` with unused tokens, as models pad their embeddings.
pub fn read(folder: &Path, size: usize) -> Result<Vocabulary> {
    let path = folder.join("tokenizer.json");
    let fault = |cause: String| Error::file(&path, cause);
    let file: File<Bpe> = parse(&path).map_err(|error| match parse(&path) {
        Ok(File { model: Tagged { r#type }, .. }) if r#type != "BPE" => {
            fault(format!("`model.type` is `{type}`; only `BPE` is supported"))
        }
        _ => error,
    })?;
    let scheme = scheme(&file).map_err(fault)?;
    let mut matching = Matching::default();
    for (option, ids) in matching.by_name() {
        ids.extend(file.added_tokens.iter().filter(|token| token.options[option] == true).map(|token| token.id));
    }
    let Bpe { vocab, merges, unk_token, .. } = file.model;
    let ordinary = vocab.into_iter().map(|(token, id)| (id, token, Kind::Normal));
    let kind = |special| if special { Kind::Control } else { Kind::Added };
    let added = file.added_tokens.into_iter().map(|token| (token.id, token.content, kind(token.special)));

    let size = size.min(MAX_TOKENS);
    let (mut tokens, mut kinds): (Vec<_>, Vec<_>) = (0..size).map(|id| (format!("[PAD{id}]"), Kind::Unused)).unzip();
    for (id, token, kind) in ordinary.chain(added) {
        let id = id as usize;
        if id >= size {
            return Err(fault(format!("{token:?} has ID {id}, but the model has only {size} tokens")));
        }
        kinds[id] = if unk_token.as_ref() == Some(&token) { Kind::Unknown } else { kind };
        tokens[id] = token;
    }
    let pair = |merge| match merge {
        Merge::Pair(left, right) => Ok((left, right)),
        Merge::Joined(text) => split_merge(&text).ok_or_else(|| fault(format!("bad merge {text:?}"))),
    };
    let merges = merges.into_iter().map(pair).collect::<Result<_>>()?;
    let mut framing = framing(folder, &tokens)?;
    match steps::opening(&file.post_processor).map_err(fault)? {
        Some(id) if id >= size as u64 => return Err(fault(format!("`post_processor` adds {id}, which is no token"))),
        Some(id) => framing = Framing { bos: Some(id as u32), add_bos: true, ..framing },
        None => {}
    }
    let mut vocabulary = Vocabulary { tokens, kinds, merges, scores: Vec::new(), scheme, matching, framing };
    if let Scheme::Pieces(_) = scheme {
        vocabulary.respell_pieces();
    }
    Ok(vocabulary)
}

fn scheme(File { normalizer, pre_tokenizer, model, .. }: &File<Bpe>) -> std::result::Result<Scheme, String> {
    let is_set = |affix: &Option<String>| affix.as_ref().is_some_and(|affix| !affix.is_empty());
    let lacks_bytes = || model.vocab.keys().filter_map(|token| byte_value(token)).count() < 256;
    let unsupported = [
        ("dropout", model.dropout.is_some_and(|share| share > 0.0)),
        ("continuing_subword_prefix", is_set(&model.continuing_subword_prefix)),
        ("end_of_word_suffix", is_set(&model.end_of_word_suffix)),
        ("ignore_merges", model.byte_fallback && model.ignore_merges),
        ("fuse_unk", model.byte_fallback && model.unk_token.is_some() && !model.fuse_unk && lacks_bytes()),
    ];
    match unsupported.iter().find(|(_, applies)| *applies) {
        Some((field, _)) => Err(format!("`model.{field}` has a value that is not supported")),
        None if model.byte_fallback => steps::pieces(normalizer, pre_tokenizer),
        None => steps::bytes(normalizer, pre_tokenizer, model.ignore_merges),
    }
}

fn framing(folder: &Path, tokens: &[String]) -> Result<Framing> {
    let config = optional_json(&folder.join("tokenizer_config.json"))?;
    let older = optional_json(&folder.join("special_tokens_map.json"))?;
    let id = |key: &str| {
        let spelling =
            [&config, &older].iter().find_map(|file| file[key].as_str().or(file[key]["content"].as_str()))?;
        tokens.iter().position(|token| token == spelling).map(|id| id as u32)
    };
    let mut ends = ends(folder, tokens.len())?;
    let eos = id("eos_token").or(ends.first().copied());
    ends.retain(|&id| Some(id) != eos);

    let inline = &config["chat_template"];
    let template = |name: &str, file: &str| {
        let named = inline.as_array().and_then(|entries| entries.iter().find(|entry| entry["name"] == name));
        let inline = named.map(|entry| &entry["template"]).or((name == "default").then_some(inline));
        match folder.join(file) {
            separate if separate.exists() => read_text(separate, MAX_FILE).map(Some),
            _ => Ok(inline.and_then(Value::as_str).map(String::from)),
        }
    };
    Ok(Framing {
        bos: id("bos_token"),
        eos,
        ends,
        add_bos: config["add_bos_token"] == true,
        template: template("default", "chat_template.jinja")?,
        tool_template: template("tool_use", "additional_chat_templates/tool_use.jinja")?,
    })
}

/// Every EOS ID that the model's settings name, once each. One beyond the vocabulary can never be drawn.
fn ends(folder: &Path, size: usize) -> Result<Vec<u32>> {
    let mut ends = Vec::new();
    for name in ["generation_config.json", "config.json"] {
        let path = folder.join(name);
        let file = optional_json(&path)?;
        for given in [&file["eos_token_id"], &file["text_config"]["eos_token_id"]] {
            let ids = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
            for id in ids.iter().filter(|id| !id.is_null()) {
                let wrong = || Error::file(&path, format!("`eos_token_id` holds {id}, which is not a token ID"));
                let id = id.as_i64().ok_or_else(wrong)?;
                ends.extend(u32::try_from(id).ok().filter(|&id| (id as usize) < size));
            }
        }
    }
    let mut seen = foldhash::HashSet::default();
    ends.retain(|&id| seen.insert(id));
    Ok(ends)
}
