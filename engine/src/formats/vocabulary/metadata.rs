//! The vocabulary in a GGUF's `tokenizer.` keys.

use std::collections::HashMap;

use super::splitting::{FALLBACK, GPT2, KNOWN, Splitting};
use super::table::MAX_TOKENS;
use super::table::{Framing, Kind, Matching, Prefix, Scheme, Vocabulary, byte_value, split_merge};
use crate::Result;
use crate::formats::gguf::Metadata;

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";
const KINDS: &str = "tokenizer.ggml.token_type";
const SCORES: &str = "tokenizer.ggml.scores";
const MERGES: &str = "tokenizer.ggml.merges";
const BOS: &str = "tokenizer.ggml.bos_token_id";
const EOS: &str = "tokenizer.ggml.eos_token_id";
const ENDS: [&str; 2] = ["tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
/// llama.cpp stops at these too: they close a file or a repository in a code completion.
const CODE_ENDS: [&str; 3] =
    ["tokenizer.ggml.fim_pad_token_id", "tokenizer.ggml.fim_rep_token_id", "tokenizer.ggml.fim_sep_token_id"];
/// GGUF has keys for three ends. Further ones are under this, followed by a number.
const MORE_ENDS: &str = "tokenizer.ggml.eog_token_id.";
const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
const ADD_EOS: &str = "tokenizer.ggml.add_eos_token";
const ADD_SPACE: &str = "tokenizer.ggml.add_space_prefix";
const PREPEND: &str = "tokenizer.ggml.metaspace.prepend_scheme";
const NFC: &str = "tokenizer.ggml.normalizer.nfc";
const WHOLE_WORDS: &str = "tokenizer.particle.ignore_merges";
const TEMPLATE: &str = "tokenizer.chat_template";
const TOOL_TEMPLATE: &str = "tokenizer.chat_template.tool_use";
/// Each changes the IDs when it is true.
const UNSUPPORTED: [&str; 3] = [
    "tokenizer.ggml.remove_extra_whitespaces",
    "tokenizer.ggml.normalizer.lowercase",
    "tokenizer.ggml.normalizer.strip_accents",
];

/// Some files from `convert` have this in [`PRE`] for [`Prefix::First`].
const SPACE_FIRST: &str = "space-first";
/// The names in [`PRE`] whose models get an opening token unless the file says otherwise.
const OPENED: [&str; 6] = ["llama-bpe", "llama3", "llama-v3", "falcon3", "tekken", "pixtral"];

/// GGUF has no keys for [`Matching`].
fn matching_key(option: &str) -> String {
    format!("tokenizer.particle.{option}_token_ids")
}

pub fn read(metadata: &Metadata) -> Result<Vocabulary> {
    let mut vocabulary = read_tokens(metadata)?;
    for key in UNSUPPORTED {
        if metadata.get(key)? == Some(true) {
            return Err(metadata.error(key, "is true, which is not supported; pass --tokenizer DIR"));
        }
    }
    // Fine-tunes carry it over from training, and their templates do not depend on it.
    if metadata.get(ADD_EOS)? == Some(true) {
        log::warn!("{}", metadata.error(ADD_EOS, "is true, but a text that is to be continued gets no closing token"));
    }
    match &mut vocabulary.scheme {
        Scheme::Bytes(way) => *way = splitting(metadata)?,
        Scheme::Pieces(_) if metadata.get(NFC)? == Some(true) => {
            return Err(metadata.error(NFC, "is true, which is supported only in a byte-level vocabulary"));
        }
        Scheme::Pieces(_) => {}
    }
    for (option, ids) in vocabulary.matching.by_name() {
        ids.extend(metadata.get::<&[i32]>(&matching_key(option))?.unwrap_or_default().iter().map(|&id| id as u32));
    }
    if vocabulary.merges.is_empty() {
        let scores = metadata.get::<&[f32]>(SCORES)?.filter(|scores| scores.len() == vocabulary.tokens.len());
        vocabulary.scores =
            scores.ok_or_else(|| metadata.error(MERGES, "is missing, and tokens have no scores"))?.into();
    }
    Ok(vocabulary)
}

fn splitting(metadata: &Metadata) -> Result<Splitting> {
    let name = metadata.get(PRE)?.unwrap_or(FALLBACK);
    if name == FALLBACK {
        let guess = "does not say how words are split, so token IDs may not be those that the model learnt";
        log::warn!("{}", metadata.error(PRE, format!("{guess}; pass --tokenizer DIR")));
    }
    let unknown = || metadata.error(PRE, format!("is `{name}`, which is not supported; pass --tokenizer DIR"));
    let named = Splitting::named(name).ok_or_else(unknown)?;
    // llama.cpp's converter labels Granite as Refact, but Granite's own tokenizer does not cut digits off first.
    let is_granite =
        name == "refact" && matches!(metadata.get("general.architecture")?, Some("granite" | "granitemoe"));
    Ok(Splitting {
        patterns: if is_granite { &[GPT2] } else { named.patterns },
        nfc: metadata.get(NFC)?.unwrap_or(named.nfc),
        whole_words: metadata.get(WHOLE_WORDS)?.unwrap_or(named.whole_words),
    })
}

fn prefix(metadata: &Metadata, by_default: bool) -> Result<Prefix> {
    Ok(match metadata.get::<&str>(PREPEND)? {
        Some("never") => Prefix::None,
        Some("first") => Prefix::First,
        Some("always") => Prefix::Always,
        Some(other) => return Err(metadata.error(PREPEND, format!("is `{other}`, not `never`, `first` or `always`"))),
        None if !metadata.get(ADD_SPACE)?.unwrap_or(by_default) => Prefix::None,
        None if metadata.get(PRE)? == Some(SPACE_FIRST) => Prefix::First,
        None => Prefix::Every,
    })
}

/// The vocabulary, as far as it takes to know what each token means.
pub fn read_tokens(metadata: &Metadata) -> Result<Vocabulary> {
    let model = metadata.require::<&str>(MODEL)?;
    let tokens = metadata.require::<&[String]>(TOKENS)?;
    if !(1..=MAX_TOKENS).contains(&tokens.len()) {
        return Err(metadata.error(TOKENS, format!("has {} tokens, not 1 to {MAX_TOKENS}", tokens.len())));
    }
    let kinds = match metadata.get::<&[i32]>(KINDS)? {
        None => vec![Kind::Normal; tokens.len()],
        Some(numbers) if numbers.len() == tokens.len() => {
            numbers.iter().map(|&number| Kind::from_number(number)).collect()
        }
        Some(numbers) => {
            return Err(metadata.error(KINDS, format!("has {} entries for {} tokens", numbers.len(), tokens.len())));
        }
    };
    let split = |merge: &String| split_merge(merge).ok_or_else(|| metadata.error(MERGES, format!("holds {merge:?}")));
    let merges = metadata.get::<&[String]>(MERGES)?.unwrap_or_default().iter().map(split).collect::<Result<_>>()?;

    let pre = metadata.get::<&str>(PRE)?;
    // Unless the file says otherwise, Llama's pieces get an opening token and a space, and Sarvam's get neither.
    let like_llama = model == "llama" && !tokens.iter().any(|token| token == "[@BOS@]");
    let prefix = prefix(metadata, like_llama)?;
    let scheme = match model {
        "llama" | "gemma4" => Scheme::Pieces(prefix),
        // The label cannot be trusted: Sarvam's pieces circulate under it, and only pieces need byte tokens.
        "gpt2" if tokens.iter().filter_map(|token| byte_value(token)).count() > 128 => Scheme::Pieces(prefix),
        "gpt2" => Scheme::Bytes(KNOWN[0].1),
        other => {
            return Err(metadata.error(MODEL, format!("is `{other}`; only `gpt2`, `llama` and `gemma4` are supported")));
        }
    };
    let id = |key: &str| match metadata.get::<usize>(key)? {
        Some(id) if id >= tokens.len() => Err(metadata.error(key, format!("is {id}, beyond the vocabulary"))),
        id => Ok(id.map(|id| id as u32)),
    };
    let more_ends = metadata.entries.keys().map(String::as_str).filter(|key| key.starts_with(MORE_ENDS));
    let ends = ENDS.into_iter().chain(CODE_ENDS).chain(more_ends).filter_map(|key| id(key).transpose());
    let is_opened = like_llama || pre.is_some_and(|name| OPENED.contains(&name));
    let framing = Framing {
        bos: id(BOS)?,
        eos: id(EOS)?,
        ends: ends.collect::<Result<_>>()?,
        // Early files of Gemma 4 deny the opening token that the model needs.
        add_bos: metadata.get(ADD_BOS)?.unwrap_or(is_opened) || model == "gemma4",
        template: metadata.get::<&str>(TEMPLATE)?.map(String::from),
        tool_template: metadata.get::<&str>(TOOL_TEMPLATE)?.map(String::from),
    };
    let matching = Matching::default();
    let mut vocabulary =
        Vocabulary { tokens: tokens.into(), kinds, merges, scores: Vec::new(), scheme, matching, framing };
    if let Scheme::Pieces(_) = scheme {
        vocabulary.respell_pieces();
    }
    Ok(vocabulary)
}

pub fn write(vocabulary: Vocabulary, metadata: &mut Metadata) {
    let Vocabulary { tokens, kinds, merges, scheme, mut matching, framing, .. } = vocabulary;
    match scheme {
        Scheme::Bytes(splitting) => {
            metadata.set(MODEL, "gpt2");
            metadata.set(PRE, splitting.name());
            metadata.set(NFC, splitting.nfc);
            metadata.set(WHOLE_WORDS, splitting.whole_words);
        }
        Scheme::Pieces(prefix) => {
            metadata.set(MODEL, "llama");
            metadata.set(PRE, FALLBACK);
            match prefix {
                Prefix::First => metadata.set(PREPEND, "first"),
                Prefix::Always => metadata.set(PREPEND, "always"),
                Prefix::None | Prefix::Every => {}
            }
            metadata.set(ADD_SPACE, prefix != Prefix::None);
            // llama.cpp merges pieces by score, so each scores by the first merge that builds it.
            let built = merges.iter().map(|(left, right)| format!("{left}{right}"));
            let ranks: HashMap<_, _> = built.zip(0..merges.len()).rev().collect();
            let score = |token| -(*ranks.get(token).unwrap_or(&merges.len()) as f32);
            metadata.set(SCORES, tokens.iter().map(score).collect::<Vec<_>>());
        }
    }
    metadata.set(TOKENS, tokens);
    metadata.set(KINDS, kinds.into_iter().map(|kind| kind as i32).collect::<Vec<_>>());
    metadata.set(MERGES, merges.iter().map(|(left, right)| format!("{left} {right}")).collect::<Vec<_>>());
    metadata.set(ADD_BOS, framing.add_bos);
    let ids = [(BOS, framing.bos), (EOS, framing.eos)].into_iter().filter_map(|(key, id)| Some((key, id?)));
    ids.for_each(|(key, id)| metadata.set(key, id));
    let end_keys = ENDS.map(String::from).into_iter().chain((0..).map(|number| format!("{MORE_ENDS}{number}")));
    end_keys.zip(framing.ends).for_each(|(key, id)| metadata.set(key, id));
    for (option, ids) in matching.by_name().into_iter().filter(|(_, ids)| !ids.is_empty()) {
        metadata.set(matching_key(option), Vec::from_iter(ids.iter().copied()));
    }
    framing.tool_template.into_iter().for_each(|template| metadata.set(TOOL_TEMPLATE, template));
    framing.template.into_iter().for_each(|template| metadata.set(TEMPLATE, template));
}
