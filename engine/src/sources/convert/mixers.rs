//! The keys of attention and of delta nets, from a `config.json`.

use super::fields::Fields;
use super::header::Header;
use super::rope;
use crate::Result;
use crate::model::{MAX_HEADS, Mixers, Trait};

const WINDOW_KINDS: [&str; 2] = ["sliding_attention", "full_attention"];

#[derive(Clone, Copy, PartialEq)]
struct Heads {
    size: u32,
    kv_count: u32,
}

/// Returns what each RoPE frequency is divided by, if anything.
pub fn write(fields: &Fields, header: &mut Header, layers: usize) -> Result<Vec<f32>> {
    let count = header.copy_count("attention.head_count", fields, "num_attention_heads")?;
    if header.family.mixers == Mixers::Latent {
        return latent(fields, header);
    }
    let size = fields.count_or("head_dim", fields.count("hidden_size")? / count)?;
    let heads =
        Heads { size: head_size(size, fields, "head_dim")?, kv_count: fields.count_or("num_key_value_heads", count)? };
    header.derive("attention.head_count_kv", heads.kv_count, fields, "num_key_value_heads");
    set_head_size(header, "", size);
    match header.family.mixers {
        Mixers::Windows { period } => {
            header.copy_count("attention.sliding_window", fields, "sliding_window")?;
            let usual = all_but_every(period, layers);
            let has_window = fields.layer_flags("layer_types", layers, &WINDOW_KINDS)?.unwrap_or(usual.clone());
            if fields.knows("global_head_dim") {
                return two_kinds_of_heads(fields, header, heads, has_window);
            }
            if has_window != usual {
                header.set("attention.sliding_window_pattern", has_window);
            }
        }
        Mixers::Hybrid { is_grouped } => {
            hybrid(fields, header, layers)?;
            if !is_grouped {
                rope::write_sections(fields, header)?;
            }
        }
        Mixers::Attention | Mixers::Latent => limit_context_to_window(fields, header, layers)?,
    }
    rope::write(fields, header, size)
}

fn head_size(size: u32, fields: &Fields, field: &str) -> Result<u32> {
    match (2..=MAX_HEADS as u32).contains(&size) && size.is_multiple_of(2) {
        true => Ok(size),
        false => fields.refuse(field, format!("but a head's size should be even and at most {MAX_HEADS}, not {size}")),
    }
}

fn set_head_size(header: &mut Header, suffix: &str, size: u32) {
    header.set(&format!("attention.key_length{suffix}"), size);
    header.set(&format!("attention.value_length{suffix}"), size);
}

/// For each layer, whether it is not the last of a period.
fn all_but_every(period: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(period)).collect()
}

/// These families have no key for a window. Within it, sliding attention is plain attention.
fn limit_context_to_window(fields: &Fields, header: &mut Header, layers: usize) -> Result<()> {
    let is_used = !fields.knows("use_sliding_window") || fields.flag("use_sliding_window")?;
    let any_slides = match fields.layer_flags("layer_types", layers, &WINDOW_KINDS)? {
        Some(has_window) => has_window.contains(&true),
        None => (fields.optional_count("max_window_layers")?.unwrap_or(0) as usize) < layers,
    };
    if is_used && any_slides && fields.has("sliding_window") {
        header.set("context_length", fields.count("sliding_window")?.min(fields.count("max_position_embeddings")?));
    }
    Ok(())
}

/// The layers without a window have heads and a RoPE of their own.
fn two_kinds_of_heads(
    fields: &Fields,
    header: &mut Header,
    usual: Heads,
    mut has_window: Vec<bool>,
) -> Result<Vec<f32>> {
    // transformers takes the last layer's window away.
    has_window.last_mut().into_iter().for_each(|last| *last = false);
    let heads = heads_by_layer(fields, usual, &has_window)?;
    let size_of_kind = |kind: bool| {
        let mut sizes = heads.iter().zip(&has_window).filter(|(_, own)| **own == kind).map(|(heads, _)| heads.size);
        let first = sizes.next().unwrap_or(usual.size);
        match sizes.all(|size| size == first) {
            true => Ok(first),
            false => fields.refuse("per_layer_config", "but layers of one type should have heads of one size"),
        }
    };
    let local = size_of_kind(true)?;
    let global = size_of_kind(false)?;
    set_head_size(header, "_swa", local);
    set_head_size(header, "", global);
    header.set("attention.head_count_kv", Vec::from_iter(heads.iter().map(|heads| heads.kv_count)));
    header.set("attention.sliding_window_pattern", has_window);
    rope::write_by_kind(fields, header, local, global)
}

fn heads_by_layer(fields: &Fields, usual: Heads, has_window: &[bool]) -> Result<Vec<Heads>> {
    if !fields.is_given("per_layer_config") {
        let mut global =
            Heads { size: head_size(fields.count("global_head_dim")?, fields, "global_head_dim")?, ..usual };
        if fields.flag("attention_k_eq_v")? {
            global.kv_count = fields.count_or("num_global_key_value_heads", usual.kv_count)?;
        }
        return Ok(has_window.iter().map(|&has_window| if has_window { usual } else { global }).collect());
    }
    let mut heads = vec![usual; has_window.len()];
    let by_layer = fields.object("per_layer_config")?;
    for layer in by_layer.keys() {
        let Some(heads) = layer.parse().ok().and_then(|layer: usize| heads.get_mut(layer)) else {
            return by_layer.refuse(layer, "but there is no such layer");
        };
        let own = by_layer.object(layer)?;
        let is_other = |key: &&str| !["head_dim", "num_key_value_heads"].contains(key);
        if let Some(key) = own.keys().filter(is_other).find(|key| own.value(key) != fields.value(key)) {
            return own.refuse(key, "and only `head_dim` and `num_key_value_heads` may differ between layers");
        }
        heads.size = head_size(own.count_or("head_dim", usual.size)?, &own, "head_dim")?;
        heads.kv_count = own.count_or("num_key_value_heads", usual.kv_count)?;
    }
    Ok(heads)
}

fn latent(fields: &Fields, header: &mut Header) -> Result<Vec<f32>> {
    let rotated = head_size(fields.count("qk_rope_head_dim")?, fields, "qk_rope_head_dim")?;
    let rank = header.copy_count("attention.kv_lora_rank", fields, "kv_lora_rank")?;
    let query_size = fields.count("qk_nope_head_dim")?.saturating_add(rotated);
    header.derive("attention.q_lora_rank", fields.count_or("q_lora_rank", 0)?, fields, "q_lora_rank");
    header.derive("attention.key_length_mla", query_size, fields, "qk_nope_head_dim");
    header.copy_count("attention.value_length_mla", fields, "v_head_dim")?;
    header.set("attention.head_count_kv", 1u32);
    header.set("attention.key_length", rank.saturating_add(rotated));
    header.set("attention.value_length", rank);
    rope::write(fields, header, rotated)
}

fn hybrid(fields: &Fields, header: &mut Header, layers: usize) -> Result<()> {
    let is_sparse = header.family.has(Trait::Streams);
    let kinds = &["linear_attention", "full_attention", "indexed_attention"][..2 + usize::from(is_sparse)];
    let interval = header.copy_count("full_attention_interval", fields, "full_attention_interval")? as usize;
    let is_recurrent = fields.layer_flags("layer_types", layers, kinds)?.unwrap_or(all_but_every(interval, layers));

    let size = header.copy_count("ssm.state_size", fields, "linear_key_head_dim")?;
    if fields.count("linear_value_head_dim")? != size {
        return fields.refuse("linear_value_head_dim", format!("and only that of the keys, {size}, is supported"));
    }
    let value_heads = header.copy_count("ssm.time_step_rank", fields, "linear_num_value_heads")?;
    header.set("ssm.inner_size", value_heads.saturating_mul(size));
    header.copy_count("ssm.group_count", fields, "linear_num_key_heads")?;
    header.copy_count("ssm.conv_kernel", fields, "linear_conv_kernel_dim")?;
    if is_sparse {
        let ratio = fields.count("indexer_compress_ratio")?;
        let ratios = Vec::from_iter(is_recurrent.iter().map(|&is_recurrent| if is_recurrent { 0 } else { ratio }));
        header.derive("attention.compress_ratios", ratios, fields, "indexer_compress_ratio");
        header.copy_count("attention.indexer.head_count", fields, "indexer_n_heads")?;
        header.copy_count("attention.indexer.key_length", fields, "indexer_head_dim")?;
        header.copy_count("attention.indexer.top_k", fields, "indexer_budget")?;
    }
    header.set("attention.recurrent_layers", is_recurrent);
    Ok(())
}
