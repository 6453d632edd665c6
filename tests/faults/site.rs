//! Where in a model each fault goes.

use particle_engine::Model;
use particle_engine::gguf::Tensor;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::catalogue::{CATALOGUE, Fault, InFile};

pub struct Site {
    pub name: &'static str,
    pub operation: &'static str,
    pub fault: Fault,
    /// `None` after the last layer.
    pub layer: Option<usize>,
    pub tensor: Option<Tensor>,
}

/// The faults that `model` has a place for, each in a seeded layer.
pub fn sites(model: &Model) -> Vec<Site> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let layers = model.weights.layers.len();
    let first_routed = model.weights.layers.iter().position(|layer| layer.feed_forward.routed.is_some());
    let site = |&(name, operation, fault): &(&'static str, &'static str, Fault)| {
        let drawn = random.random_range(first_routed.unwrap_or(0)..layers);
        let layer = match (operation, fault) {
            ("output-norm" | "head", _) => None,
            ("embedding", _) | (_, Fault::File(InFile::Key(..))) => Some(0),
            _ => Some(drawn),
        };
        let names = match &fault {
            Fault::Product(names, _) => *names,
            Fault::File(InFile::Scaled(name, _) | InFile::OneWeightScaled(name, _) | InFile::Rotated(name)) => {
                std::slice::from_ref(name)
            }
            Fault::File(InFile::TwoExpertsSwapped) => &["ffn_down_exps"],
            Fault::Routing(_) => &["ffn_gate_inp"],
            Fault::File(InFile::Key(..)) | Fault::Attention(_) => &[],
        };
        let spellings = names.iter().flat_map(|name| [format!("blk.{drawn}.{name}.weight"), format!("{name}.weight")]);
        let tensor = spellings.into_iter().find_map(|name| model.gguf.tensor(&name)).cloned();
        (tensor.is_some() || names.is_empty()).then_some(Site { name, operation, fault, layer, tensor })
    };
    CATALOGUE.iter().filter_map(site).collect()
}
