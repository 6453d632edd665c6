//! The keys of the n-gram table. The constants of its hash are tensors in a checkpoint, and keys in a GGUF.

use std::collections::BTreeMap;

use super::config::Layout;
use crate::Result;
use crate::formats::safetensors::StoredTensor;

/// The GGUF's key, and the tensor's name in its layer.
const CONSTANTS: [(&str, &str); 3] = [
    ("ple.layer_multipliers", "ple.ple_embedding.layer_multipliers"),
    ("ple.head_offsets", "ple.ple_embedding.ngram_heads_offsets"),
    ("ple.head_vocab_sizes", "ple.ple_embedding.ngram_heads_vocab_sizes"),
];

/// Takes the constants out of `tensors`, and completes `layout` with them.
pub fn write(tensors: &mut BTreeMap<String, StoredTensor>, layout: &mut Layout) -> Result<()> {
    let Layout { fields, header, config, .. } = layout;
    let layer = match fields.counts("ple_layer_ids")?[..] {
        [] => return Ok(()),
        [number] if (1..=config.shape.layers).contains(&(number as usize)) => number - 1,
        _ => return fields.refuse("ple_layer_ids", "and only one of the layers, counted from 1, is supported"),
    };
    header.set("ple.layers", vec![layer]);
    header.copy_count("ple.conv_kernel", fields, "ple_conv_kernel_size")?;
    let size = header.copy_count("ple.ngram_size", fields, "ngram_size")?;
    let heads = header.copy_count("ple.heads_per_ngram", fields, "heads_per_ngram")?.saturating_mul(size - 1);
    let width = fields.count_or("ple_embed_dim", fields.count("hidden_size")?)?;
    if !width.is_multiple_of(heads) {
        return fields.refuse("ple_embed_dim", format!("but {width} values cannot be shared among {heads} heads"));
    }
    header.derive("embedding_length_per_layer_input", width / heads, fields, "ple_embed_dim");
    match fields.counts("eos_token_id")?.first() {
        Some(&token) => header.set("ple.eos_token_id", token),
        None => return fields.refuse("eos_token_id", "but the n-grams need it"),
    }
    for ((key, name), len) in CONSTANTS.into_iter().zip([size, heads, heads]) {
        let ending = format!("layers.{layer}.{name}");
        let is_wanted = |name: &String, _: &mut _| name.ends_with(&ending);
        match tensors.extract_if(.., is_wanted).next() {
            Some((_, tensor)) => header.set(key, tensor.whole_numbers(len as usize)?),
            None => return fields.refuse("ple_layer_ids", format!("but there is no tensor {ending}")),
        }
    }
    *config = header.load()?;
    Ok(())
}
