//! Finds out why logits are not finite.

use std::sync::{Arc, OnceLock};

use particle_kernels::{KvType, MixerKind};

use super::sequence::Observer;
use super::session::Session;
use crate::Error;
use crate::metrics::Operation;

/// Notes the first output that is not finite.
struct Watch(Arc<OnceLock<(usize, Operation)>>);

impl Observer for Watch {
    fn operation(&mut self, _position: usize, layer: usize, operation: Operation, values: &[f32]) {
        if !values.iter().all(|value| value.is_finite()) {
            self.0.get_or_init(|| (layer, operation));
        }
    }
}

impl Session {
    /// The error for logits that hold a NaN or an infinity. It feeds the session's tokens again, to find their source.
    pub fn explain_non_finite(&mut self) -> Error {
        let tokens = self.tokens().to_vec();
        let first = Arc::new(OnceLock::new());
        let observer = self.sequence.set_observer(Some(Box::new(Watch(first.clone()))));
        let turns = self.monitor.turns.take();
        self.rewind(0);
        let replayed = self.feed(&tokens).map(drop);
        self.set_observer(observer);
        self.monitor.turns = turns;
        if let Err(error) = replayed {
            return error;
        }
        let layers = &self.model.weights.layers;
        let has_finite_norms = |layer: usize| {
            let MixerKind::Attention(attention) = &layers[layer].mixer.kind else { return false };
            let mut weights =
                attention.norms.iter().flat_map(|norms| norms.query.floats().iter().chain(norms.key.floats()));
            weights.all(|weight| weight.is_finite())
        };
        let cause = match first.get().copied() {
            Some((layer, Operation::Attention)) if self.settings.kv_type == KvType::F16 && has_finite_norms(layer) => {
                format!(
                    "keys or values of layer {layer} overflow the F16 KV cache, which ends at 65504; use `kv-type = f32`"
                )
            }
            Some((layer, Operation::Attention)) if self.settings.kv_type == KvType::Q8_0 && has_finite_norms(layer) => {
                format!("keys or values of layer {layer} overflow the F16 scales of the KV cache; use `kv-type = f32`")
            }
            Some((layer, operation)) if layer < layers.len() => {
                format!("it starts in layer {layer}, {operation}, whose weights may be damaged")
            }
            Some((_, operation)) => format!("it starts in the {operation}, whose weights may be damaged"),
            None => "it starts in the output head, whose weights may be damaged".into(),
        };
        Error::file(&self.model.gguf.metadata.path, format!("the logits are not finite: {cause}"))
    }
}
