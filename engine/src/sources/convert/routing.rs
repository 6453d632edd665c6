//! The keys of the routed and shared experts, from a `config.json`.

use particle_kernels::Gating;

use super::fields::Fields;
use super::header::Header;
use crate::Result;

pub fn write(fields: &Fields, header: &mut Header, layers: usize) -> Result<()> {
    if !fields.knows("num_experts") || fields.knows("enable_moe_block") && !fields.flag("enable_moe_block")? {
        return Ok(());
    }
    let family = header.family;
    header.copy_count("expert_count", fields, "num_experts")?;
    header.copy_count("expert_used_count", fields, "num_experts_per_tok")?;
    header.copy_count("expert_feed_forward_length", fields, width_field(fields))?;
    header.copy_factor("expert_weights_scale", fields, "routed_scaling_factor")?;
    if fields.knows("n_shared_experts") {
        header.set("expert_shared_count", fields.optional_count("n_shared_experts")?.unwrap_or(0));
        header.copy_count("expert_shared_feed_forward_length", fields, shared_width_field(fields))?;
    }
    if family.may_have("leading_dense_block_count") {
        header.set("leading_dense_block_count", dense_layers(fields, layers)? as u32);
    }
    if family.may_have("expert_gating_func") {
        let is_sigmoid = family.gating == Gating::Sigmoid || fields.text("scoring_func")? == Some("sigmoid");
        header.set("expert_gating_func", if is_sigmoid { 2u32 } else { 1 });
    }
    let normalize = if fields.knows("norm_topk_prob") { fields.flag("norm_topk_prob")? } else { family.normalize };
    if family.may_have("expert_weights_norm") {
        header.set("expert_weights_norm", normalize);
    } else if normalize != family.normalize {
        return fields.refuse("norm_topk_prob", format!("and only {} is supported", family.normalize));
    }
    if fields.optional_count("n_group")? > Some(1) && fields.text("topk_method")? != Some("greedy") {
        header.copy_count("expert_group_count", fields, "n_group")?;
        header.copy_count("expert_group_used_count", fields, "topk_group")?;
    }
    Ok(())
}

fn width_field(fields: &Fields) -> &'static str {
    if fields.knows("moe_intermediate_size") { "moe_intermediate_size" } else { "intermediate_size" }
}

/// The field with the width of each shared expert.
pub fn shared_width_field(fields: &Fields) -> &'static str {
    if fields.has("shared_expert_intermediate_size") { "shared_expert_intermediate_size" } else { width_field(fields) }
}

fn dense_layers(fields: &Fields, layers: usize) -> Result<usize> {
    match fields.layer_flags("mlp_layer_types", layers, &["dense", "sparse"])? {
        None => Ok(layers.min(fields.optional_count("first_k_dense_replace")?.unwrap_or(0) as usize)),
        Some(is_dense) if is_dense.iter().rev().is_sorted() => Ok(is_dense.partition_point(|&is_dense| is_dense)),
        Some(_) => fields.refuse("mlp_layer_types", "and a dense layer after a sparse one is not supported"),
    }
}
