//! Kernel variants that are the defaults, but for the one fault that their name stands for.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use particle_engine::Model;
use particle_kernels::attention::{KvCache, Queries};
use particle_kernels::projection::{Inputs, Weights};
use particle_kernels::registry::{ATTENTIONS, PROJECTIONS, ROUTINGS, close};
use particle_kernels::{Isa, Pool, math};

use crate::catalogue::{CATALOGUE, Fault, InAttention, InProduct, InRouting};
use crate::site::{Site, sites};

/// The name under which the variants have no fault.
pub const SOUND: &str = "sound";
/// A kernel is not told which matrix it has, so it knows the rows by this many of their first bytes.
const ROW_START: usize = 48;
const FAULTY_ROW: usize = 37;
const FAULTY_EXPERT: usize = 3;
const FAULTY_HEAD: usize = 1;

struct Planted {
    model: Arc<Model>,
    site: Site,
    rows: HashMap<Vec<u8>, usize>,
}

/// What this process's command line asks for.
static PLANTED: LazyLock<Option<Planted>> = LazyLock::new(|| {
    let model = Model::open(std::env::args().skip_while(|word| word != "--model").nth(1)?).ok()?;
    let name = std::env::args().find_map(|word| word.strip_prefix("--attention=").map(String::from))?;
    let site = sites(&model).into_iter().find(|site| site.name == name)?;
    let mut rows = HashMap::new();
    if let Some(tensor) = &site.tensor {
        let matrix = model.gguf.matrix(tensor);
        let starts = matrix.bytes().chunks(matrix.format.bytes(matrix.columns)).map(|row| row[..ROW_START].to_vec());
        rows.extend(starts.zip(0..));
    }
    Some(Planted { model, site, rows })
});

/// Attention runs once in each layer, so counting its calls tells the layer.
static ATTENTION_CALLS: AtomicUsize = AtomicUsize::new(0);

pub fn register() {
    for name in CATALOGUE.iter().map(|entry| entry.0).chain([SOUND]) {
        PROJECTIONS.register(close(name, project, "planted"));
        ATTENTIONS.register(close(name, attend, "planted"));
        ROUTINGS.register(close(name, select, "planted"));
    }
}

impl Planted {
    fn is_in_its_layer(&self) -> bool {
        Some((ATTENTION_CALLS.load(Relaxed) - 1) % self.model.weights.layers.len()) == self.site.layer
    }
}

fn project(isa: Isa, weights: Weights, inputs: &Inputs, out: &mut [f32]) {
    let sound = PROJECTIONS.all()[1].run;
    sound(isa, weights, inputs, out);
    let Some(Planted { site: Site { fault: Fault::Product(_, fault), tensor: Some(tensor), .. }, rows, .. }) =
        &*PLANTED
    else {
        return;
    };
    let Some(&first) = weights.bytes.get(..ROW_START).and_then(|start| rows.get(start)) else { return };
    let mut altered = vec![0.0; out.len()];
    sound(isa, weights, &altered_inputs(inputs, *fault), &mut altered);

    let right = out.to_vec();
    for (index, out) in out.iter_mut().enumerate() {
        let token = index / weights.rows();
        let expert = (first + index % weights.rows()) / tensor.shape[1];
        let row = (first + index % weights.rows()) % tensor.shape[1];
        *out = match *fault {
            InProduct::Scaled(factor) => *out * factor,
            InProduct::StepsScaled(factor) if inputs.tokens == 1 => *out * factor,
            InProduct::OneExpertScaled(factor) if expert == FAULTY_EXPERT => *out * factor,
            InProduct::LastBlock | InProduct::CoarseInputs => altered[index],
            InProduct::LastBlockOfOneRow if row == FAULTY_ROW => altered[index],
            InProduct::OneRowNegated if row == FAULTY_ROW => -*out,
            InProduct::TwoRowsSwapped if row == FAULTY_ROW => right[index + 1],
            InProduct::TwoRowsSwapped if row == FAULTY_ROW + 1 => right[index - 1],
            InProduct::LastToken if token > 0 && token + 1 == inputs.tokens => right[index - weights.rows()],
            _ => *out,
        };
    }
}

/// Coarser, or without each token's last group.
fn altered_inputs(inputs: &Inputs, fault: InProduct) -> Inputs {
    let mut copy = Inputs { tokens: inputs.tokens, floats: inputs.floats.clone(), quantized: inputs.quantized.clone() };
    if fault == InProduct::CoarseInputs {
        for group in &mut copy.quantized {
            let codes: &mut [i8; 32] = bytemuck::cast_mut(&mut group.codes);
            codes
                .iter_mut()
                .for_each(|code| *code = ((f32::from(*code) / 4.0).round_ties_even() * 4.0).min(127.0) as i8);
            let half_sums = [&codes[..16], &codes[16..]].map(|half| half.iter().copied().map(f32::from).sum());
            group.half_sums = half_sums;
            group.sum = half_sums[0] + half_sums[1];
        }
    } else {
        copy.floats.iter_mut().rev().take(inputs.tokens).for_each(|group| group.fill(0.0));
        copy.quantized.iter_mut().rev().take(inputs.tokens).for_each(|group| group.scale = 0.0);
    }
    copy
}

fn attend(pool: &mut Pool, isa: Isa, queries: &Queries, cache: &KvCache, out: &mut [f32]) {
    ATTENTION_CALLS.fetch_add(1, Relaxed);
    let planted = PLANTED.as_ref().filter(|planted| planted.is_in_its_layer());
    let Some(Planted { site: Site { fault: Fault::Attention(fault), .. }, model, .. }) = planted else {
        return (ATTENTIONS.all()[1].run)(pool, isa, queries, cache, out);
    };
    pool.for_chunks(out, cache.head_size, |index, out| {
        let token = index / queries.heads;
        let head = index % queries.heads;
        let position = queries.position + token;
        let mut query = queries.head(token, head, cache.head_size).to_vec();
        let mut kv_head = head / (queries.heads / cache.heads);
        let mut seen = 0..position + 1;
        let mut score_scale = queries.scale;
        let mut output_scale = 1.0;
        let mut total = 0.0;
        match *fault {
            InAttention::ScoresScaled(factor) => score_scale *= factor,
            InAttention::OutputScaled(factor) => output_scale = factor,
            InAttention::OneHeadsRope if head == FAULTY_HEAD => {
                let rope = &model.config.shape.attention(0).unwrap().rope;
                let mut angles = vec![0.0; 2 * rope.frequencies.len()];
                rope.cos_sin(1, &mut angles);
                math::rotate(&mut query, &angles, rope.style);
            }
            InAttention::MissesItself => seen.end = position.max(1),
            InAttention::StepsMissThemselves if queries.tokens == 1 => seen.end = position.max(1),
            InAttention::SeesTheNext if token + 1 < queries.tokens => seen.end += 1,
            InAttention::MissesTheFirst => seen.start = position.min(1),
            InAttention::Forgets => seen.start = seen.end.saturating_sub(256),
            InAttention::WrongKvHead if head == FAULTY_HEAD => kv_head = (kv_head + 1) % cache.heads,
            InAttention::LastDimension => query[cache.head_size - 1] = 0.0,
            InAttention::Denominator => total = 1.0,
            _ => {}
        }
        let score =
            |at| query.iter().enumerate().map(|(i, q)| q * cache.key(at, kv_head, i)).sum::<f32>() * score_scale;
        let scores = Vec::from_iter(seen.clone().map(score));
        let largest = scores.iter().copied().fold(f32::MIN, f32::max);
        let weights = Vec::from_iter(scores.iter().map(|score| (score - largest).exp()));
        total += weights.iter().sum::<f32>();
        for (i, out) in out.iter_mut().enumerate() {
            let sum: f32 = seen.clone().zip(&weights).map(|(at, weight)| weight * cache.value(at, kv_head, i)).sum();
            *out = sum / total * output_scale;
        }
    });
}

fn select(keys: &[f32], best: &mut [u32]) {
    let sound = ROUTINGS.all()[1].run;
    sound(keys, best);
    let planted = PLANTED.as_ref().filter(|planted| planted.is_in_its_layer());
    let Some(Planted { site: Site { fault: Fault::Routing(fault), .. }, .. }) = planted else { return };
    let last = best.len() - 1;
    match fault {
        InRouting::NextBestForLast => {
            let mut one_more = vec![0; best.len() + 1];
            sound(keys, &mut one_more);
            best[last] = one_more[last + 1];
        }
        InRouting::PicksOneTwice => best[last] = best[0],
        InRouting::NeverTheLastExperts => sound(&keys[..keys.len() - 2], best),
    }
}
