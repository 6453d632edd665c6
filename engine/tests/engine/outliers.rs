//! Trained models have a few channels that are far larger than the rest, which random weights lack.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use particle_engine::bench::Bench;
use particle_engine::{Model, Observer, Session};
use particle_kernels::{Device, Matrix, MixerKind};

use crate::common::{pass_of, settings};

/// A copy of `model` in which one weight of every 61 in a norm is many times the others.
pub fn with_outliers(model: &Model, path: &Path) -> Arc<Model> {
    let mut bytes = std::fs::read(&model.gguf.files[0].path).unwrap();
    // With `keeps_size`, the others shrink, as a trained model's next matrix would make up for the large ones.
    let mut stretch = |norm: &Matrix, factor: f32, keeps_size: bool| {
        let rest = if keeps_size { (1.0 + factor * factor / 61.0).sqrt().recip() } else { 1.0 };
        for (index, value) in bytes[norm.span()].as_chunks_mut().0.iter_mut().enumerate() {
            *value = (f32::from_le_bytes(*value) * rest * if index % 61 == 5 { factor } else { 1.0 }).to_le_bytes();
        }
    };
    for layer in &model.weights.layers {
        stretch(&layer.mixer_norm.weights, 100.0, true);
        stretch(&layer.ffn_norm.weights, 100.0, true);
        // These write into the residual.
        layer.post_norms.iter().for_each(|norms| stretch(&norms.ffn, 3000.0, false));
        if let MixerKind::Attention(attention) = &layer.mixer.kind {
            attention.norms.iter().for_each(|norms| stretch(&norms.key, 30.0, true));
        }
    }
    std::fs::write(path, bytes).unwrap();
    Model::open(path).unwrap()
}

/// The first pass's picks, by position and layer, which all later ones are given.
#[derive(Clone, Default)]
struct Pinned(Arc<Mutex<HashMap<[usize; 2], Vec<u32>>>>);

impl Observer for Pinned {
    fn routing(&mut self, position: usize, layer: usize, _: &[f32], experts: &mut [u32]) {
        let mut picks = self.0.lock().unwrap();
        let first = picks.entry([position, layer]).or_insert_with(|| experts.to_vec());
        experts.copy_from_slice(first);
    }
}

/// How far the default kernels of the CPU, and of `device`, are from the reference: the median over the rows of logits.
pub fn distances(model: &Arc<Model>, device: Device, bench: Bench) -> [f32; 2] {
    let pinned = Pinned::default();
    let pass = |text: &str| {
        let mut session = Session::new(model.clone(), &settings(text)).unwrap();
        session.set_observer(Some(Box::new(pinned.clone())));
        Vec::from_iter(pass_of(&mut session, bench).unwrap().into_iter().map(f32::from_bits))
    };
    let expected = pass("reference=true");
    let width = model.config.shape.vocabulary;
    [Device::Cpu, device].map(|device| {
        let actual = pass(&format!("backend={device}"));
        let distance = |(a, b): (&[f32], &[f32])| a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
        let mut rows = Vec::from_iter(expected.chunks(width).zip(actual.chunks(width)).map(distance));
        rows.sort_by(f32::total_cmp);
        rows[rows.len() / 2]
    })
}
