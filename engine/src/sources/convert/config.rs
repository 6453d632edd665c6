//! A checkpoint's `config.json` as GGUF metadata.

use std::path::Path;

use serde_json::Value as Json;

use super::fields::Fields;
use super::header::Header;
use super::{mixers, model_types, routing};
use crate::formats::vocabulary::folder::optional_json;
use crate::model::{Config, MAX_LAYERS, Trait};
use crate::{Error, Result};

/// The GGUF's key, then the field, for the factors that only some model types have.
const FACTORS: [(&str, &str); 5] = [
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
    ("final_logit_softcapping", "final_logit_softcapping"),
];

/// What conversion has to know of a model.
pub struct Layout {
    pub(super) fields: Fields,
    pub(super) header: Header,
    pub(super) config: Config,
    /// The embedding may serve as the output head.
    pub(super) is_tied: bool,
    /// The rows and columns of FP8 weights that share a scale, if not all of a matrix do.
    pub(super) fp8_block: Option<[usize; 2]>,
    /// What each RoPE frequency is divided by; empty for none.
    pub(super) rope_divisors: Vec<f32>,
}

pub fn read(folder: &Path) -> Result<Layout> {
    let path = folder.join("config.json");
    let outer = match optional_json(&path)? {
        Json::Null => return Err(Error::file(folder, "not a checkpoint: there is no config.json in it")),
        json => Fields::new(&path, String::new(), &json),
    };
    let name = outer.text("model_type")?.unwrap_or_default();
    let all = model_types::all();
    let Some(model_type) = all.iter().find(|model_type| model_type.names.contains(&name)) else {
        let known = Vec::from_iter(all.iter().flat_map(|model_type| model_type.names).copied()).join(", ");
        return Err(Error::file(&path, format!("model_type `{name:.80}` is not one of {known}")));
    };
    // A model that also takes images keeps its language model's fields apart.
    let inner = outer.object("text_config")?;
    let text = if outer.has("text_config") && model_type.names.len() > 1 { &inner } else { &outer };
    if text.text("model_type")?.is_some_and(|name| !model_type.names.contains(&name)) {
        return text.refuse("model_type", format!("which does not go with `{name}`"));
    }
    let fields = text.read_as(model_type)?;
    let is_tied = match outer.optional_flag("tie_word_embeddings")? {
        Some(is_tied) => is_tied || text.flag("tie_word_embeddings")?,
        None => fields.flag("tie_word_embeddings")?,
    };
    let fp8_block = fp8_block(if outer.has("quantization_config") { &outer } else { text })?;

    let mut header = Header::new(&path, model_type.family);
    let layers = sizes(&fields, &mut header)?;
    let rope_divisors = mixers::write(&fields, &mut header, layers)?;
    routing::write(&fields, &mut header, layers)?;
    Ok(Layout { config: header.load()?, fields, header, is_tied, fp8_block, rope_divisors })
}

/// Writes what concerns the whole model, and returns the number of layers.
fn sizes(fields: &Fields, header: &mut Header) -> Result<usize> {
    let layers = header.copy_count("block_count", fields, "num_hidden_layers")? as usize;
    if layers > MAX_LAYERS {
        return fields.refuse("num_hidden_layers", format!("above the limit of {MAX_LAYERS}"));
    }
    header.copy_count("vocab_size", fields, "vocab_size")?;
    header.copy_count("embedding_length", fields, "hidden_size")?;
    header.copy_count("context_length", fields, "max_position_embeddings")?;
    if fields.knows("intermediate_size") {
        header.copy_count("feed_forward_length", fields, "intermediate_size")?;
    }
    header.set("attention.layer_norm_rms_epsilon", fields.factor("rms_norm_eps")? as f32);
    for (key, field) in FACTORS {
        header.copy_factor(key, fields, field)?;
    }
    if header.family.has(Trait::PostNorms) {
        header.set("embedding_length_per_layer_input", 0u32);
    }
    if header.family.has(Trait::Streams) {
        header.copy_count("hyper_connection.count", fields, "hc_count")?;
        header.copy_count("hyper_connection.low_rank", fields, "hc_lowrank")?;
    }
    Ok(layers)
}

/// Also refuses the methods whose weights cannot be read.
fn fp8_block(fields: &Fields) -> Result<Option<[usize; 2]>> {
    let quantization = fields.object("quantization_config")?;
    if fields.has("quantization_config") && !matches!(quantization.text("quant_method")?, Some("fp8" | "mxfp4")) {
        return quantization.refuse("quant_method", "and only fp8 or mxfp4 is supported");
    }
    match quantization.counts("weight_block_size")?[..] {
        [] if quantization.knows("weight_block_size") => Ok(None),
        [] => Ok(Some([128, 128])),
        [rows @ (1..), columns @ (1..)] => Ok(Some([rows as usize, columns as usize])),
        _ => quantization.refuse("weight_block_size", "but should be a number of rows and a number of columns"),
    }
}
