//! The vocabulary in a Hugging Face folder: `tokenizer.json`, and the files beside it that frame text.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::splitting::{GPT2, KNOWN};
use super::table::MAX_TOKENS;
use super::table::{Framing, Kind, Prefix, Scheme, Vocabulary, split_merge};
use crate::{Error, Result, read_text};

const MAX_FILE: u64 = 256 << 20;

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    added_tokens: Vec<Added>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    model: Bpe,
}

#[derive(Deserialize)]
struct Added {
    id: u32,
    content: String,
    special: bool,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, u32>,
    merges: Vec<Merge>,
    unk_token: Option<String>,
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
    let file: File = parse(&path)?;
    let scheme = scheme(&file).map_err(|cause| Error::file(&path, cause))?;
    let Bpe { vocab, merges, unk_token, .. } = file.model;
    let ordinary = vocab.into_iter().map(|(token, id)| (id, token, Kind::Normal));
    let kind = |special| if special { Kind::Control } else { Kind::Added };
    let added = file.added_tokens.into_iter().map(|token| (token.id, token.content, kind(token.special)));

    let size = size.min(MAX_TOKENS);
    let (mut tokens, mut kinds): (Vec<_>, Vec<_>) = (0..size).map(|id| (format!("[PAD{id}]"), Kind::Unused)).unzip();
    for (id, token, kind) in ordinary.chain(added) {
        let id = id as usize;
        if id >= size {
            return Err(Error::file(&path, format!("{token:?} has ID {id}, but the model has only {size} tokens")));
        }
        kinds[id] = if unk_token.as_ref() == Some(&token) { Kind::Unknown } else { kind };
        tokens[id] = token;
    }
    let pair = |merge| match merge {
        Merge::Pair(left, right) => Ok((left, right)),
        Merge::Joined(text) => split_merge(&text).ok_or_else(|| Error::file(&path, format!("bad merge {text:?}"))),
    };
    let merges = merges.into_iter().map(pair).collect::<Result<_>>()?;
    let mut framing = framing(folder, &tokens)?;
    let processors = steps(&file.post_processor, "processors");
    framing.add_bos |= processors.iter().any(|step| step["single"][0]["SpecialToken"].is_object());
    let mut vocabulary = Vocabulary { tokens, kinds, merges, scores: Vec::new(), scheme, framing };
    if let Scheme::Pieces(_) = scheme {
        vocabulary.respell_pieces();
    }
    Ok(vocabulary)
}

/// The steps of a component, which is absent, one step, or a sequence under `key`.
fn steps<'a>(component: &'a Value, key: &str) -> Vec<&'a Value> {
    match component[key].as_array() {
        Some(sequence) => sequence.iter().collect(),
        None => component.is_object().then_some(component).into_iter().collect(),
    }
}

/// A step that is not understood is refused, since passing over it would give other IDs than the model learnt.
fn scheme(file: &File) -> std::result::Result<Scheme, String> {
    let mut prefix = Prefix::None;
    let mut pattern = "";
    let mut digits = false;
    let mut nfc = false;
    let pieces = file.model.byte_fallback;
    for step in [steps(&file.normalizer, "normalizers"), steps(&file.pre_tokenizer, "pretokenizers")].concat() {
        match (step["type"].as_str().unwrap_or_default(), pieces) {
            ("Replace" | "Split", true) if step["pattern"]["String"] == " " => {}
            ("Prepend", true) => prefix = Prefix::Every,
            ("Metaspace", true) if step["split"] == false => match step["prepend_scheme"].as_str() {
                Some("never") => {}
                Some("first") => prefix = Prefix::First,
                _ => prefix = Prefix::Every,
            },
            ("NFC", false) => nfc = true,
            ("Digits", false) if step["individual_digits"] == true => digits = true,
            ("Split", false) if pattern.is_empty() => pattern = step["pattern"]["Regex"].as_str().unwrap_or("?"),
            ("ByteLevel", false) if step["add_prefix_space"] != true && step["use_regex"] == false => {}
            ("ByteLevel", false) if step["add_prefix_space"] != true && pattern.is_empty() => pattern = GPT2,
            _ => return Err(format!("the step {step} is not supported")),
        }
    }
    if pieces {
        return Ok(Scheme::Pieces(prefix));
    }
    let wanted = (pattern, digits, nfc, file.model.ignore_merges);
    let known = KNOWN.iter().map(|row| row.1).find(|by| (by.pattern, by.digits, by.nfc, by.whole_words) == wanted);
    known.map(Scheme::Bytes).ok_or_else(|| format!("this way to split words is not supported: {}", file.pre_tokenizer))
}

fn framing(folder: &Path, tokens: &[String]) -> Result<Framing> {
    let config = optional_json(&folder.join("tokenizer_config.json"))?;
    let id = |key: &str| {
        let spelling = config[key].as_str().or(config[key]["content"].as_str())?;
        tokens.iter().position(|token| token == spelling).map(|id| id as u32)
    };
    let ends = optional_json(&folder.join("generation_config.json"))?["eos_token_id"].clone();
    let ends = ends.as_array().map_or(std::slice::from_ref(&ends), Vec::as_slice).iter().filter_map(Value::as_u64);
    let ends = ends.filter(|&id| id < tokens.len() as u64).map(|id| id as u32);
    let bos = id("bos_token");
    let eos = id("eos_token");

    let separate = folder.join("chat_template.jinja");
    let inline = &config["chat_template"];
    let default = inline.as_array().and_then(|named| named.iter().find(|entry| entry["name"] == "default"));
    let template = match separate.exists() {
        true => Some(read_text(&separate, MAX_FILE)?),
        false => default.map_or(inline, |entry| &entry["template"]).as_str().map(String::from),
    };
    let ends = ends.filter(|&id| Some(id) != eos).collect();
    Ok(Framing { bos, eos, ends, add_bos: config["add_bos_token"] == true, template })
}
