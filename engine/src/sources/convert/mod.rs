//! Streams a safetensors checkpoint into a GGUF, in memory that does not grow with the model.

pub(crate) mod config;
mod plan;
mod recipe;

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::sync_channel;

use crate::formats::safetensors::StoredTensor;
use particle_kernels::{Format, Quantizer};
pub use recipe::Recipe;
pub(crate) use recipe::is_sensitive;

use crate::formats::gguf::{Tensor, Writer};
use crate::formats::{safetensors, vocabulary};
use crate::progress::Progress;
use crate::{Error, Result, machine};

/// About how many weights a thread takes at a time.
const PIECE: usize = 1 << 18;

/// Whole rows of one tensor.
struct Piece<'a> {
    source: &'a StoredTensor,
    weights: Range<usize>,
    format: Format,
    columns: usize,
    /// The rows in a head, if their two halves are to be interleaved.
    head: Option<usize>,
}

impl Piece<'_> {
    fn encode(&self, bytes: &mut Vec<u8>, values: &mut Vec<f32>) -> Result<Vec<u8>> {
        values.resize(self.weights.len(), 0.0);
        self.source.read(self.weights.start, bytes, values)?;
        let blocks = Quantizer::new(self.format).expect("recipes use formats that can be written").quantize(values);
        let Some(head) = self.head else { return Ok(blocks) };
        let rows: Vec<&[u8]> = blocks.chunks(self.format.bytes(self.columns)).collect();
        let pairs = rows.chunks(head).flat_map(|rows| (0..head).map(|row| rows[row / 2 + row % 2 * head / 2]));
        Ok(pairs.collect::<Vec<_>>().concat())
    }
}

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
    let sources = safetensors::open(folder)?;
    let planned = plan::plan(&sources, &layout).map_err(|cause| Error::file(folder, cause))?;
    vocabulary::metadata::write(vocabulary::folder::read(folder, layout.vocabulary)?, &mut layout.metadata);
    layout.metadata.set("general.name", name);
    layout.metadata.set("general.file_type", recipe.file_type());
    layout.metadata.set("general.quantization_version", 2u32);

    let mut tensors = Vec::new();
    let mut pieces = Vec::new();
    if !layout.rope_divisors.is_empty() {
        tensors.push(Tensor::new("rope_freqs.weight", &[layout.rope_divisors.len()], Format::F32));
    }
    let has_head = planned.iter().any(|tensor| tensor.role == "output");
    for tensor in &planned {
        let shape: Vec<usize> = tensor.shape.iter().rev().copied().collect();
        let role = if tensor.role == "token_embd" && !has_head { "output" } else { tensor.role };
        let columns = shape[0];
        let depth = (tensor.layer.unwrap_or(0), layout.layers);
        let format = if shape.len() == 1 { Format::F32 } else { recipe.format(role, depth, columns) };
        let head = layout.interleave.filter(|_| matches!(role, "attn_q" | "attn_k"));
        let step = PIECE.next_multiple_of(columns * head.unwrap_or(1));
        if head.is_some_and(|head| shape.len() != 2 || !shape[1].is_multiple_of(head)) {
            return Err(Error::file(folder, format!("{} is not made of whole heads", tensor.name())));
        }
        for (source, part) in &tensor.parts {
            let ranges = part.clone().step_by(step).map(|start| start..part.end.min(start + step));
            pieces.extend(ranges.map(|weights| Piece { source, weights, format, columns, head }));
        }
        tensors.push(Tensor::new(tensor.name(), &shape, format));
    }
    let total = tensors.iter().map(|tensor| tensor.size() as u64).sum();
    let mut writer = Writer::create(output, &layout.metadata, &tensors)?;
    writer.write(bytemuck::cast_slice(&layout.rope_divisors))?;
    let mut written = size_of_val(&layout.rope_divisors[..]) as u64;
    let label = format!("converting to {recipe}");
    encode_in_order(&pieces, |bytes| {
        written += bytes.len() as u64;
        progress(&label, written, total);
        if cancel.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { writer.write(bytes) }
    })?;
    writer.finish()?;
    // The loader knows which tensors and shapes the configuration calls for.
    crate::Model::open(output).map(drop).map_err(|cause| {
        std::fs::remove_file(output).ok();
        Error::file(folder, format!("the checkpoint does not match its config.json: {cause}"))
    })
}

/// Threads take the pieces in turn, and each runs a few ahead of `write`.
fn encode_in_order(pieces: &[Piece], mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let threads = machine::cores();
    std::thread::scope(|scope| {
        let start = |first| {
            let (sender, receiver) = sync_channel(8);
            let mut own = pieces.iter().skip(first).step_by(threads);
            let mut bytes = Vec::new();
            let mut values = Vec::new();
            scope.spawn(move || own.try_for_each(|piece| sender.send(piece.encode(&mut bytes, &mut values)).ok()));
            receiver
        };
        let queues: Vec<_> = (0..threads).map(start).collect();
        queues.iter().cycle().map_while(|queue| queue.recv().ok()).try_for_each(|bytes| write(&bytes?))
    })
}
