//! Which tensors of a checkpoint make up each tensor of the GGUF.

use std::collections::BTreeMap;

use super::config::Layout;
use super::names::{NGRAM_TABLE, Rule, rules};
use super::source::Source;
use super::view::View;
use crate::Result;

/// What may come before the name that a tensor has in the language model.
const WRAPPERS: [&str; 2] = ["model.", "language_model."];

/// The parts that take images and sound, and that predict further tokens.
const OTHER_PARTS: [&str; 8] = [
    "visual",
    "vision_tower",
    "audio_tower",
    "embed_vision",
    "embed_audio",
    "mm_projector",
    "multi_modal_projector",
    "mtp",
];

/// Tensors that only repeat the configuration, or that serve kernels which round their inputs to FP8.
const NEEDLESS: [&str; 3] = ["rotary_emb.inv_freq", "activation_scale", "input_scale"];

/// A tensor of the GGUF.
pub struct Planned<'a> {
    pub layer: Option<usize>,
    /// Its name without the layer or `.weight`.
    pub role: &'static str,
    pub view: View<'a>,
}

/// By their names in the GGUF.
pub type Plan<'a> = BTreeMap<String, Planned<'a>>;

pub fn gguf_name(layer: Option<usize>, role: &str) -> String {
    let layer = layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
    let is_whole = role.ends_with(".bias") || role.ends_with(".scale") || role == "ssm_a";
    format!("{layer}{role}{}", if is_whole { "" } else { ".weight" })
}

/// The layer of a checkpoint's tensor, and the rest of its name.
fn locate(mut name: &str) -> (Option<usize>, &str) {
    while let Some(rest) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = rest;
    }
    let name = name.strip_suffix(".weight").unwrap_or(name);
    let in_layer = name.strip_prefix("layers.").and_then(|name| name.split_once('.'));
    in_layer.and_then(|(layer, rest)| Some((Some(layer.parse().ok()?), rest))).unwrap_or((None, name))
}

/// Whether the logits of text depend on the tensor. Layers past the last are for multi-token prediction.
pub fn is_needed(name: &str, layers: usize) -> bool {
    match locate(name) {
        (_, name) if NEEDLESS.iter().any(|ending| name.ends_with(ending)) => false,
        (Some(layer), _) => layer < layers,
        (None, name) => !name.split('.').next().is_some_and(|part| OTHER_PARTS.contains(&part)),
    }
}

/// The name as rules have it, and the number that `#` stands for.
fn pattern(name: &str) -> (String, Option<usize>) {
    let name = name.replace("block_sparse_moe", "mlp");
    let numbered = ["experts.", "shard_"].into_iter().find_map(|marker| {
        let (before, rest) = name.split_once(marker)?;
        let after = rest.trim_start_matches(|letter: char| letter.is_ascii_digit());
        Some((format!("{before}{marker}#{after}"), Some(rest.strip_suffix(after)?.parse().ok()?)))
    });
    numbered.unwrap_or((name, None))
}

/// A tensor with no place in the GGUF is an error: without it the model would compute something else.
pub fn plan<'a>(sources: &'a BTreeMap<String, Source>, layout: &Layout) -> Result<Plan<'a>> {
    let has_mxfp4 = sources.values().any(Source::is_mxfp4);
    let rules = rules(&layout.config, layout.fields.flag("rope_interleave")?, has_mxfp4);
    let mut groups = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (name, source) in sources {
        let (layer, name) = locate(name);
        let (pattern, number) = pattern(name);
        if let Some(twin) = groups.entry((layer, pattern)).or_default().insert(number, source) {
            return Err(source.tensor.error(format!("is there twice, also as {}", twin.tensor.name)));
        }
    }
    let mut plan = Plan::new();
    for ((layer, pattern), group) in groups {
        let parts = Vec::from_iter(group.values().copied());
        let first = &parts[0].tensor;
        let own = Vec::from_iter(rules.iter().filter(|rule| rule.from.contains(&pattern.as_str())));
        if own.is_empty() {
            return Err(first.error("is not supported"));
        }
        for &Rule { to: role, ref transform, .. } in own {
            let shape = joined_shape(&group, role, layout)?;
            let unfit = || first.error(format!("has the shape {:?}, which does not fit config.json", first.shape));
            let view = View::new(&parts, shape, transform.clone()).ok_or_else(unfit)?;
            // The others would be transposed, which the shape of a square matrix does not show.
            if has_mxfp4 && role.ends_with("_exps") && !view.is_mxfp4() {
                return Err(first.error("is not MXFP4, though other experts are"));
            }
            let layer = layer.filter(|_| role != NGRAM_TABLE);
            if let Some(twin) = plan.insert(gguf_name(layer, role), Planned { layer, role, view }) {
                return Err(first.error(format!("is there twice, also as {}", twin.view.origin())));
            }
        }
    }
    tie(&mut plan, layout)?;
    Ok(plan)
}

/// That of one tensor, of a layer's experts stacked, or of a table's shards one after another.
fn joined_shape(group: &BTreeMap<Option<usize>, &Source>, role: &str, layout: &Layout) -> Result<Vec<usize>> {
    if let Some(empty) = group.values().find(|source| source.shape.contains(&0)) {
        return Err(empty.tensor.error("is empty"));
    }
    let first = group.values().next().expect("a group is made for a tensor");
    let find_gap = |count: usize, is_alike: &dyn Fn(&Source) -> bool| {
        (0..count.max(group.len())).find(|&number| !group.get(&Some(number)).is_some_and(|source| is_alike(source)))
    };
    if group.len() == 1 && group.contains_key(&None) {
        // A convolution has one input for each channel, and the shared expert's gate has one output.
        return Ok(match (role, &first.shape[..]) {
            ("ssm_conv1d" | "ple_conv1d", &[channels, 1, taps]) => vec![channels, taps],
            ("ffn_gate_inp_shexp", &[1, columns]) => vec![columns],
            (_, shape) => shape.to_vec(),
        });
    }
    if role == NGRAM_TABLE {
        let shards = layout.fields.count("split_ngram_parts")? as usize;
        return match find_gap(shards, &|source| source.columns() == first.columns()) {
            Some(shard) => {
                Err(first.tensor.error(format!("is there, but shard {shard} is missing or has another width")))
            }
            None => Ok(vec![group.values().map(|source| source.rows()).sum(), first.columns()]),
        };
    }
    match find_gap(layout.config.shape.mixture.experts, &|source| source.shape == first.shape) {
        Some(expert) => Err(first.tensor.error(format!("is there, but expert {expert} lacks one of the same shape"))),
        None => Ok([&[group.len()], &first.shape[..]].concat()),
    }
}

/// As in transformers, either of two tied matrices stands for both, and two that differ are not tied after all.
fn tie(plan: &mut Plan, layout: &Layout) -> Result<()> {
    let [embedding_name, head_name] = ["token_embd", "output"].map(|role| gguf_name(None, role));
    let Some(head) = plan.remove(&head_name) else {
        return match layout.is_tied {
            true => Ok(()),
            false => layout.fields.refuse("tie_word_embeddings", "but there is no tensor lm_head.weight"),
        };
    };
    match plan.get(&embedding_name) {
        None if layout.is_tied => plan.insert(embedding_name, Planned { role: "token_embd", ..head }),
        Some(embedding) if layout.is_tied && are_equal(&embedding.view, &head.view)? => None,
        _ => plan.insert(head_name, head),
    };
    Ok(())
}

fn are_equal(one: &View, other: &View) -> Result<bool> {
    if one.shape != other.shape {
        return Ok(false);
    }
    for piece in one.pieces() {
        if one.values(piece.clone())? != other.values(piece)? {
            return Ok(false);
        }
    }
    Ok(true)
}
