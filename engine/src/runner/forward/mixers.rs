//! From a block's input to its heads' results: attention of all kinds, and the delta net.

use particle_kernels::Buffer::{self, Attended, Normed, Packed, Qkv, Selection, Spare, Wide};
use particle_kernels::{
    Attention, AttentionShape, Convolution, DeltaNet, IndexerShape, Latent, Linear, Map, Mixer, MixerKind, QkNorms,
};

use crate::Result;
use crate::metrics::Operation;
use crate::runner::pass::Pass;

type Step<T = ()> = particle_kernels::Result<T>;

/// Sets `Attended`. With `only_wanted`, it leaves the batch narrowed.
pub fn mix(pass: &mut Pass, mixer: &Mixer, only_wanted: bool) -> Result<()> {
    let shape = &pass.shape.mixers[pass.layer];
    let attended = Attended.rows(shape.attended_width());
    pass.run(Operation::Qkv, Qkv.rows(shape.qkv_width()), |pass| match latent(mixer) {
        Some(latent) => into_latent_space(pass, &mixer.qkv, latent),
        None => pass.backend.project(&mixer.qkv, Normed, Qkv),
    })?;
    match &mixer.kind {
        MixerKind::DeltaNet(net) => pass.run(Operation::DeltaNet, attended, |pass| {
            delta_net(pass, net)?;
            if only_wanted { pass.narrow(Some(attended)) } else { Ok(()) }
        }),
        MixerKind::Attention(attention) => {
            let shape = pass.shape.attention(pass.layer)?;
            if let (Some(indexer), Some(norms)) = (&shape.indexer, &attention.indexer_norms) {
                let chosen = Selection.rows(pass.batch.most_pages());
                pass.run(Operation::Selection, chosen, |pass| select(pass, shape, indexer, norms))?;
            }
            pass.run(Operation::Attention, attended, |pass| attend(pass, shape, attention, only_wanted))
        }
    }
}

/// Where the rows are that the output matrix takes.
pub fn results(pass: &mut Pass, mixer: &Mixer) -> Step<Buffer> {
    let Some(latent) = latent(mixer) else { return Ok(Attended) };
    pass.backend.project_heads(&latent.out_of, pass.shape.attention(pass.layer)?.heads, Attended, Packed)?;
    Ok(Packed)
}

fn latent(mixer: &Mixer) -> Option<&Latent> {
    match &mixer.kind {
        MixerKind::Attention(attention) => attention.latent.as_ref(),
        MixerKind::DeltaNet(_) => None,
    }
}

fn attend(pass: &mut Pass, shape: &AttentionShape, attention: &Attention, only_wanted: bool) -> Step {
    let size = shape.head_size;
    let qkv = Qkv.rows(shape.qkv_width());
    if attention.normalizes_values {
        pass.normalize(qkv.columns(shape.query_width() + shape.kv_width(), shape.kv_width()).split(size), None)?;
    }
    pass.backend.attend(pass.layer, attention, only_wanted)?;
    if only_wanted {
        pass.narrow(shape.is_gated.then_some(qkv))?;
    }
    if shape.is_gated {
        let gates = qkv.columns(0, shape.query_width()).split(2 * size).columns(size, size);
        let heads = Attended.rows(shape.attended_width()).split(size);
        pass.backend.map(Map::SigmoidGate(gates), heads, heads)?;
    }
    Ok(())
}

/// A block's key is the norm of the mean of its positions' keys.
fn select(pass: &mut Pass, shape: &AttentionShape, indexer: &IndexerShape, norms: &QkNorms) -> Step {
    let qkv = Qkv.rows(shape.qkv_width());
    let place = pass.shape.state_place(pass.layer).convolution;
    let pooling = Convolution { shape: indexer.pooling(), weights: None, place };
    pass.normalize(
        qkv.columns(shape.indexer_start(), indexer.heads * indexer.size).split(indexer.size),
        Some(&norms.query),
    )?;
    pass.backend.convolve(pooling, qkv.columns(qkv.stride - indexer.size, indexer.size), Packed)?;
    pass.normalize(Packed.rows(indexer.size), Some(&norms.key))?;
    pass.backend.select(pass.layer)
}

/// Fills `Qkv` with each head's query, whose plain part is taken into the latent space, and with the one key.
fn into_latent_space(pass: &mut Pass, parts: &[Linear], latent: &Latent) -> Step {
    let shape = pass.shape.attention(pass.layer)?;
    let heads = shape.heads;
    let rank = shape.value_size();
    let rotated = shape.rope.width();
    let plain = latent.into.columns;
    let first = parts[0].weights.rows;
    let projected = Spare.rows(first + shape.head_size);
    pass.backend.project(parts, Normed, Spare)?;

    let key = Qkv.rows(shape.qkv_width()).columns(shape.query_width(), shape.head_size);
    pass.backend.map(Map::Norm(Some(&latent.norm)), projected.columns(first, rank), key.columns(0, rank))?;
    pass.backend.map(Map::Copy, projected.columns(first + rank, rotated), key.columns(rank, rotated))?;

    let mut queries = projected.columns(0, first);
    if let Some((norm, widen)) = &latent.queries {
        pass.backend.map(Map::Norm(Some(norm)), queries, Packed.rows(first))?;
        pass.project(widen, Packed, Wide)?;
        queries = Wide.rows(widen.weights.rows);
    }
    let queries = queries.split(plain + rotated);
    let to = Qkv.rows(shape.qkv_width()).columns(0, shape.query_width()).split(shape.head_size);
    pass.backend.map(Map::Copy, queries.columns(plain, rotated), to.columns(rank, rotated))?;
    pass.backend.map(Map::Copy, queries.columns(0, plain), Packed.rows(heads * plain).split(plain))?;
    pass.backend.project_heads(&latent.into, heads, Packed, Wide)?;
    pass.backend.map(Map::Copy, Wide.rows(heads * rank).split(rank), to.columns(0, rank))
}

fn delta_net(pass: &mut Pass, net: &DeltaNet) -> Step {
    let shape = pass.shape.delta_net(pass.layer)?;
    let size = shape.head_size;
    let qkv = Qkv.rows(shape.qkv_width());
    let place = pass.shape.state_place(pass.layer).convolution;
    let convolution = Convolution { shape: shape.convolution(), weights: Some(&net.convolution), place };
    let channels = convolution.shape.channels;
    let queries_and_keys = Wide.rows(channels).columns(0, 2 * shape.key_width()).split(size);
    pass.backend.convolve_to_units(convolution, qkv.columns(0, channels), queries_and_keys)?;
    pass.backend.recur(pass.layer, net)?;

    let gates = qkv.columns(channels, shape.value_width()).split(size);
    let gate = if net.has_sigmoid_gate { Map::SigmoidGate(gates) } else { Map::SiluGate(gates) };
    pass.backend.normalize_and_gate(&net.norm, gate, Attended.rows(shape.value_width()).split(size))
}
