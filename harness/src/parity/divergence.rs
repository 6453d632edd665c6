//! Where an arm goes wrong: the token, the layer and the operation.

use std::fmt;

use particle_engine::{Operation, Result};
use serde::{Deserialize, Serialize};

use super::flips::Flip;
use super::local::{Local, Symptom};
use super::recording::{Kind, Recording};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Divergence {
    pub position: usize,
    pub token: u32,
    /// `None` after the last layer, and where only the logits could be seen.
    pub layer: Option<usize>,
    pub operation: String,
    /// The operation's error over its output's size.
    pub relative_error: Option<f64>,
    /// For each layer and then the head: the largest such error.
    pub error_by_layer: Vec<f64>,
}

impl Divergence {
    pub(crate) fn in_logits(position: usize, tokens: &[u32]) -> Self {
        Self { position, token: tokens[position], operation: "logits".into(), ..Self::default() }
    }

    pub(crate) fn at_flip(flip: &Flip, tokens: &[u32]) -> Self {
        Self { layer: Some(flip.layer), operation: "routing".into(), ..Self::in_logits(flip.position, tokens) }
    }

    pub(crate) fn first_fault(local: &Local) -> Option<Self> {
        let fault = local.faults.first()?;
        let has_error = !matches!(fault.symptom, Symptom::NotFinite | Symptom::Picks);
        Some(Self {
            position: fault.position,
            token: fault.token,
            layer: fault.layer,
            operation: fault.operation.clone(),
            relative_error: has_error.then_some(fault.relative_error),
            error_by_layer: local.error_by_layer.clone(),
        })
    }

    /// The first operation, in the order of the forward pass, whose output has other bits in two recordings of `tokens`.
    pub(crate) fn first_changed_bit(
        expected: &Recording,
        actual: &Recording,
        layers: usize,
        tokens: &[u32],
    ) -> Result<Option<Self>> {
        let mut first = None;
        let mut error_by_layer = vec![0.0; layers + 1];
        for (layer, largest) in error_by_layer.iter_mut().enumerate() {
            for (kind, name) in Operation::ALL.iter().flat_map(|&operation| outputs_of(operation)) {
                let is_in_both = |&position: &usize| [expected, actual].iter().all(|it| it.has(position, layer, kind));
                for position in (0..tokens.len()).filter(is_in_both) {
                    let wanted: Vec<u32> = expected.read(position, layer, kind)?;
                    let found: Vec<u32> = actual.read(position, layer, kind)?;
                    if wanted == found {
                        continue;
                    }
                    let relative_error = relative_error(&wanted, &found).filter(|_| kind != Kind::Picks);
                    *largest = relative_error.unwrap_or(0.0).max(*largest);
                    first.get_or_insert_with(|| Self {
                        layer: (layer < layers).then_some(layer),
                        operation: name.into(),
                        relative_error,
                        ..Self::in_logits(position, tokens)
                    });
                }
            }
        }
        Ok(first.map(|first| Self { error_by_layer, ..first }))
    }
}

/// What a recording holds of an operation, with the name to blame.
fn outputs_of(operation: Operation) -> impl Iterator<Item = (Kind, &'static str)> {
    let further = match operation {
        Operation::Qkv => Some((Kind::KeysValues, operation.name())),
        Operation::Router => Some((Kind::Picks, "routing")),
        _ => None,
    };
    std::iter::once((Kind::Output(operation), operation.name())).chain(further)
}

/// Of two vectors given by their bits. `None` if it is not finite.
fn relative_error(expected: &[u32], actual: &[u32]) -> Option<f64> {
    let value = |bits: &u32| f64::from(f32::from_bits(*bits));
    let error: f64 = expected.iter().zip(actual).map(|(a, b)| (value(a) - value(b)).powi(2)).sum();
    let size: f64 = expected.iter().map(|bits| value(bits).powi(2)).sum();
    Some((error / size).sqrt()).filter(|share| share.is_finite())
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let layer = self.layer.map(|layer| format!("layer {layer}, ")).unwrap_or_default();
        write!(f, "position {} (token {}), {layer}{}", self.position, self.token, self.operation)
    }
}
