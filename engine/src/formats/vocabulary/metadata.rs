//! The vocabulary in a GGUF's `tokenizer.` keys.

use std::collections::HashMap;

use super::splitting::{KNOWN, Splitting};
use super::table::MAX_TOKENS;
use super::table::{Framing, Kind, Prefix, Scheme, Vocabulary, byte_value, split_merge};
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
const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
const ADD_SPACE: &str = "tokenizer.ggml.add_space_prefix";
const TEMPLATE: &str = "tokenizer.chat_template";

/// GGUF has no key for [`Prefix::First`], and other readers ignore this one in a vocabulary of pieces.
const SPACE_FIRST: &str = "space-first";

pub fn read(metadata: &Metadata) -> Result<Vocabulary> {
    let mut vocabulary = read_tokens(metadata)?;
    if let Scheme::Bytes(splitting) = &mut vocabulary.scheme {
        let name = metadata.get(PRE)?.unwrap_or("default");
        let unknown = || metadata.error(PRE, format!("is `{name}`, which is not supported; pass --tokenizer DIR"));
        *splitting = Splitting::named(name).ok_or_else(unknown)?;
        // llama.cpp's converter labels Granite as Refact, but Granite's own tokenizer does not cut digits off first.
        splitting.digits &= (name, metadata.get("general.architecture")?) != ("refact", Some("granitemoe"));
    }
    if vocabulary.merges.is_empty() {
        let scores = metadata.get::<&[f32]>(SCORES)?.filter(|scores| scores.len() == vocabulary.tokens.len());
        vocabulary.scores =
            scores.ok_or_else(|| metadata.error(MERGES, "is missing, and tokens have no scores"))?.into();
    }
    Ok(vocabulary)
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
    let prefix = match metadata.get(ADD_SPACE)?.unwrap_or(like_llama) {
        true if pre == Some(SPACE_FIRST) => Prefix::First,
        true => Prefix::Every,
        false => Prefix::None,
    };
    let scheme = match model {
        "llama" => Scheme::Pieces(prefix),
        // The label cannot be trusted: Sarvam's pieces circulate under it, and only pieces need byte tokens.
        "gpt2" if tokens.iter().filter_map(|token| byte_value(token)).count() > 128 => Scheme::Pieces(prefix),
        "gpt2" => Scheme::Bytes(KNOWN[0].1),
        other => return Err(metadata.error(MODEL, format!("is `{other}`; only `gpt2` and `llama` are supported"))),
    };
    let id = |key| match metadata.get::<usize>(key)? {
        Some(id) if id >= tokens.len() => Err(metadata.error(key, format!("is {id}, beyond the vocabulary"))),
        id => Ok(id.map(|id| id as u32)),
    };
    let framing = Framing {
        bos: id(BOS)?,
        eos: id(EOS)?,
        ends: id(ENDS[0])?.into_iter().chain(id(ENDS[1])?).collect(),
        add_bos: metadata.get(ADD_BOS)?.unwrap_or(like_llama || matches!(pre, Some("llama-bpe" | "llama3" | "tekken"))),
        template: metadata.get::<&str>(TEMPLATE)?.map(String::from),
    };
    let mut vocabulary = Vocabulary { tokens: tokens.into(), kinds, merges, scores: Vec::new(), scheme, framing };
    if let Scheme::Pieces(_) = scheme {
        vocabulary.respell_pieces();
    }
    Ok(vocabulary)
}

pub fn write(vocabulary: Vocabulary, metadata: &mut Metadata) {
    let Vocabulary { tokens, kinds, merges, scheme, framing, .. } = vocabulary;
    match scheme {
        Scheme::Bytes(splitting) => {
            metadata.set(MODEL, "gpt2");
            metadata.set(PRE, splitting.name());
        }
        Scheme::Pieces(prefix) => {
            metadata.set(MODEL, "llama");
            metadata.set(PRE, if prefix == Prefix::First { SPACE_FIRST } else { "default" });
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
    ids.chain(ENDS.into_iter().zip(framing.ends)).for_each(|(key, id)| metadata.set(key, id));
    framing.template.into_iter().for_each(|template| metadata.set(TEMPLATE, template));
}
