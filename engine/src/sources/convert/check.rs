//! Holds a plan against its `config.json` before any weight is written.

use std::collections::HashSet;
use std::path::Path;

use particle_kernels::{Format, Gating, Matrix, MixerShape};

use super::config::Layout;
use super::plan::{Plan, gguf_name};
use super::routing::shared_width_field;
use crate::model::{MAX_HEADS, Tensors, Trait, Weights};
use crate::{Error, Result};

/// Returns the names of the tensors that must be F32.
pub fn check(folder: &Path, plan: &Plan, layout: &Layout) -> Result<HashSet<String>> {
    check_rows(plan, layout, None, "token_embd", "vocab_size", 1)?;
    for layer in 0..layout.config.shape.layers {
        check_layer(plan, layout, layer)?;
    }
    let zeros = Matrix::from_bytes(Format::F32, MAX_HEADS, &[0; 4 * MAX_HEADS])?;
    let mut rehearsal = Rehearsal { folder, plan, zeros, used: HashSet::new(), floats: HashSet::new() };
    Weights::find(&mut rehearsal, &mut layout.config.clone())?;
    match plan.iter().find(|(name, _)| !rehearsal.used.contains(*name)) {
        Some((_, unused)) => Err(rehearsal.mismatch(format!("tensor {} has no place in it", unused.view.origin()))),
        None => Ok(rehearsal.floats),
    }
}

/// What the loader would take from the tensors alone, though the configuration says it too.
fn check_layer(plan: &Plan, layout: &Layout, layer: usize) -> Result<()> {
    let Layout { fields, config, .. } = layout;
    let expect = |role: &str, is_expected: bool, field: &str| {
        let name = gguf_name(Some(layer), role);
        match plan.get(&name) {
            Some(found) if !is_expected => {
                fields.refuse(field, format!("but there is a tensor {}", found.view.origin()))
            }
            None if is_expected => fields.refuse(field, format!("but there is no tensor for {name}")),
            _ => Ok(()),
        }
    };
    if let MixerShape::Attention(attention) = &config.shape.mixers[layer] {
        let is_biased = fields.flag("attention_bias")?;
        for role in ["attn_q.bias", "attn_k.bias", "attn_v.bias"] {
            expect(role, is_biased, "attention_bias")?;
        }
        expect("attn_output.bias", fields.optional_flag("o_proj_bias")?.unwrap_or(is_biased), "attention_bias")?;
        if fields.knows("use_qk_norm") {
            expect("attn_q_norm", fields.flag("use_qk_norm")?, "use_qk_norm")?;
        }
        if fields.knows("attention_k_eq_v") {
            expect("attn_v", attention.window.is_some() || !fields.flag("attention_k_eq_v")?, "attention_k_eq_v")?;
        }
    }
    check_rows(plan, layout, Some(layer), "ffn_gate", "intermediate_size", 1)?;
    if layer >= config.dense_layers && plan.contains_key(&gguf_name(Some(layer), "ffn_gate_inp")) {
        let shared = fields.optional_count("n_shared_experts")?.unwrap_or(0);
        expect("ffn_gate_shexp", shared > 0, "n_shared_experts")?;
        check_rows(plan, layout, Some(layer), "ffn_gate_shexp", shared_width_field(fields), shared)?;
        expect("exp_probs_b.bias", config.shape.mixture.gating == Gating::Sigmoid, "scoring_func")?;
        expect("ffn_down_exps.scale", config.family.has(Trait::PostNorms), "enable_moe_block")?;
    }
    Ok(())
}

/// If there is a matrix `role`, it has `times` as many rows as `field` says.
fn check_rows(plan: &Plan, layout: &Layout, layer: Option<usize>, role: &str, field: &str, times: u32) -> Result<()> {
    let Some(tensor) = plan.get(&gguf_name(layer, role)) else { return Ok(()) };
    let rows = tensor.view.shape[0];
    match rows == layout.fields.count(field)? as usize * times as usize {
        true => Ok(()),
        false => layout.fields.refuse(field, format!("but tensor {} has {rows} rows", tensor.view.origin())),
    }
}

/// Lets the loader, which knows what a family needs, ask for the tensors of a file that is yet to be written.
struct Rehearsal<'a> {
    folder: &'a Path,
    plan: &'a Plan<'a>,
    /// Stands for all weights. It is long enough for the few vectors that the loader looks into.
    zeros: Matrix,
    used: HashSet<String>,
    floats: HashSet<String>,
}

impl Rehearsal<'_> {
    fn mismatch(&self, problem: String) -> Error {
        Error::file(self.folder, format!("the checkpoint does not match its config.json: {problem}"))
    }
}

impl Tensors for Rehearsal<'_> {
    fn rows(&self, name: &str) -> Option<usize> {
        Some(self.plan.get(name)?.view.shape.iter().rev().nth(1).copied().unwrap_or(1))
    }

    fn matrix(&mut self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let tensor = self.plan.get(name).ok_or_else(|| self.mismatch(format!("there is no tensor for {name}")))?;
        let found = &tensor.view.shape;
        let wanted = Vec::from_iter(shape.iter().rev().copied());
        if *found != wanted {
            let origin = tensor.view.origin();
            return Err(self.mismatch(format!("tensor {origin} gives {name} the shape {found:?}, not {wanted:?}")));
        }
        self.used.insert(name.into());
        Ok(Matrix { columns: shape[0], rows: shape[1..].iter().product(), ..self.zeros.clone() })
    }

    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Matrix> {
        self.floats.insert(name.into());
        self.matrix(name, shape)
    }
}
