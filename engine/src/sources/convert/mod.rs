//! Streams a safetensors checkpoint into a GGUF, in memory that does not grow with the model.

mod check;
pub(crate) mod config;
mod fields;
mod header;
mod mixers;
mod model_types;
mod names;
mod ngrams;
mod plan;
mod recipe;
mod rope;
mod routing;
mod source;
mod view;

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::sync_channel;

use particle_kernels::{Format, Quantizer};
pub use recipe::Recipe;
pub(crate) use recipe::is_sensitive;
use view::View;

use crate::formats::gguf::{Tensor, Writer};
use crate::formats::{safetensors, vocabulary};
use crate::progress::Progress;
use crate::{Error, Result, machine};

/// Writes the checkpoint in `folder` as the GGUF `output`, which must not exist and appears only when it is whole.
pub fn convert(
    folder: &Path,
    output: &Path,
    name: &str,
    recipe: Recipe,
    progress: Progress,
    cancel: &AtomicBool,
) -> Result<()> {
    let mut layout = config::read(folder)?;
    let layers = layout.config.shape.layers;
    let mut stored = safetensors::open(folder)?;
    stored.retain(|name, _| plan::is_needed(name, layers));
    ngrams::write(&mut stored, &mut layout)?;
    let sources = source::pair(stored, layout.fp8_block)?;
    let plan = plan::plan(&sources, &layout)?;
    let floats = check::check(folder, &plan, &layout)?;

    let metadata = &mut layout.header.metadata;
    let tokens = layout.fields.count("vocab_size")? as usize;
    vocabulary::metadata::write(vocabulary::folder::read(folder, tokens)?, metadata);
    metadata.set("general.name", name);
    metadata.set("general.file_type", recipe.file_type());
    metadata.set("general.quantization_version", 2u32);

    let mut tensors = Vec::new();
    if !layout.rope_divisors.is_empty() {
        tensors.push(Tensor::new("rope_freqs.weight", &[layout.rope_divisors.len()], Format::F32));
    }
    let mut in_order = Vec::from_iter(&plan);
    in_order.sort_by_key(|(_, tensor)| (tensor.layer, tensor.role));
    let mut views = Vec::new();
    for (name, tensor) in in_order {
        let shape = Vec::from_iter(tensor.view.shape.iter().rev().copied());
        let is_head = tensor.role == "token_embd" && !plan.contains_key("output.weight");
        let format = if shape.len() == 1 || floats.contains(name) {
            Format::F32
        } else if tensor.view.is_mxfp4() && recipe.keeps_mxfp4() {
            Format::MXFP4
        } else {
            recipe.format(if is_head { "output" } else { tensor.role }, (tensor.layer.unwrap_or(0), layers), shape[0])
        };
        tensors.push(Tensor::new(name, &shape, format));
        views.push((&tensor.view, format));
    }
    let total = tensors.iter().map(|tensor| tensor.size() as u64).sum();
    let mut writer = Writer::create(output, metadata, &tensors)?;
    writer.write(bytemuck::cast_slice(&layout.rope_divisors))?;
    let mut written = size_of_val(&layout.rope_divisors[..]) as u64;
    let label = format!("converting to {recipe}");
    encode_in_order(&views, |bytes| {
        written += bytes.len() as u64;
        progress(&label, written, total);
        if cancel.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { writer.write(bytes) }
    })?;
    writer.finish()
}

fn encode(view: &View, piece: Range<usize>, format: Format) -> Result<Vec<u8>> {
    if format == Format::MXFP4 {
        return view.mxfp4_blocks(piece);
    }
    Ok(Quantizer::new(format).expect("recipes use formats that can be written").quantize(&view.values(piece)?))
}

/// Threads take the pieces in turn, and each runs a few ahead of `write`.
fn encode_in_order(views: &[(&View, Format)], mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let threads = machine::cores();
    std::thread::scope(|scope| {
        let start = |first| {
            let (sender, receiver) = sync_channel(4);
            let all = views.iter().flat_map(|&(view, format)| view.pieces().map(move |piece| (view, piece, format)));
            let mut own = all.skip(first).step_by(threads);
            scope
                .spawn(move || own.try_for_each(|(view, piece, format)| sender.send(encode(view, piece, format)).ok()));
            receiver
        };
        let queues: Vec<_> = (0..threads).map(start).collect();
        queues.iter().cycle().map_while(|queue| queue.recv().ok()).try_for_each(|bytes| write(&bytes?))
    })
}
