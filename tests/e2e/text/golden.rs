//! Every architecture and weight type against llama.cpp's FP32 logits. `tests/fixtures/make_logits.py` records those
//! from the models that these tests leave in `target/tmp/golden`.

use std::fs;
use std::path::{Path, PathBuf};

use particle_engine::gguf::{Gguf, Tensor, Writer};
use particle_engine::{Model, Session, Settings};
use particle_kernels::Format;

use super::checkpoint::{self, fixture};
use super::configs::{DEEP, WIDE};

const PROMPT: usize = 40;

/// The folder that stays, without the earlier model of this name.
fn kept_folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("golden");
    fs::create_dir_all(&folder).unwrap();
    fs::remove_file(folder.join(format!("{name}.gguf"))).ok();
    folder
}

/// The largest difference from the golden `name`, over the end of the prompt and two more steps.
pub fn gap(model: &Path, settings: &Settings, name: &str) -> f32 {
    let ids: Vec<u32> = (0..PROMPT as u32 + 2).map(|position| (37 * position + 11) % 512).collect();
    let mut session = Session::new(Model::open(model).unwrap(), settings).unwrap();
    let steps = [&ids[..PROMPT]].into_iter().chain(ids[PROMPT..].chunks(1));
    let logits: Vec<f32> = steps.flat_map(|step| session.feed(step).unwrap().to_vec()).collect();
    let golden = fs::read(fixture(&format!("logits/{name}.f32"))).unwrap_or_default();
    if golden.len() != 4 * logits.len() {
        return f32::INFINITY;
    }
    let expected = golden.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
    expected.zip(logits).map(|(expected, found)| (expected - found).abs()).max_by(f32::total_cmp).unwrap()
}

/// Logits have a deviation of about 1, which a wrong forward pass misses by as much.
fn check(model: &Path, name: &str) {
    let reference = gap(model, &Settings::reference(), name);
    let default = gap(model, &Settings::default(), name);
    assert!(reference < 1e-3 && default < 0.1, "{name}: {reference} by reference, {default} by default");
}

#[test]
fn every_architecture_agrees_with_llama_cpp() {
    let models = WIDE.map(|family| checkpoint::model(family, "BF16", &kept_folder(family)));
    models.iter().zip(WIDE).for_each(|(model, family)| check(model, family));
}

#[test]
fn every_weight_type_agrees_with_llama_cpp() {
    let scratch = tempfile::tempdir().unwrap();
    let plain = Gguf::open(checkpoint::model(DEEP, "F32", scratch.path())).unwrap();
    let mut formats = Format::ALL.iter().rev().cycle();
    let mut retype = |tensor: &Tensor| match tensor.shape.len() > 1 && !tensor.name.contains("gate_inp") {
        true => Tensor { format: *formats.next().unwrap(), ..tensor.clone() },
        false => tensor.clone(),
    };
    let tensors: Vec<_> = plain.tensors.iter().map(&mut retype).collect();
    assert!(Format::ALL.iter().all(|&format| tensors.iter().any(|tensor| tensor.format == format)));

    let model = kept_folder("types").join("types.gguf");
    let mut writer = Writer::create(&model, &plain.metadata, &tensors).unwrap();
    for (tensor, seed) in tensors.iter().zip(0..) {
        let mut bytes = vec![0; tensor.size()];
        tensor.format.fill_random(seed, if tensor.shape.len() > 1 { 0.06 } else { 1.0 }, &mut bytes);
        writer.write(&bytes).unwrap();
    }
    writer.finish().unwrap();
    check(&model, "types");
}
