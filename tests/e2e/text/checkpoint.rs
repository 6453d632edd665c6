//! Tiny seeded safetensors checkpoints, laid out as each family's published ones are.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::configs;
use super::layouts::{NGRAM_HEADS, Slot, slots};
use crate::common::particle;

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)
}

#[derive(Clone)]
pub struct Stored {
    pub name: String,
    pub dtype: &'static str,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

#[derive(Clone)]
pub struct Checkpoint {
    pub config: Value,
    pub tensors: Vec<Stored>,
    /// A folder of the fixtures.
    tokenizer: &'static str,
}

/// Evenly spread from -1 to 1.
struct Noise(u64);

impl Noise {
    fn next(&mut self) -> f32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 40) as f32 / (1 << 23) as f32 - 1.0
    }

    fn byte(&mut self) -> u8 {
        (128.0 + 128.0 * self.next()) as u8
    }
}

impl Checkpoint {
    /// `name` is one of `configs`. The weights are BF16, unless it asks for a quantization.
    pub fn new(name: &str) -> Checkpoint {
        let (_, config) = configs::all().into_iter().find(|(own, _)| own == name).unwrap();
        let hidden = config.get("text_config").unwrap_or(&config)["hidden_size"].as_u64().unwrap() as usize;
        let noise = &mut Noise(1);
        let mut tensors = Vec::new();
        for slot in slots(name, &config) {
            if name.ends_with("-fp8") && slot.name.contains("_proj") {
                tensors.extend(fp8(slot, noise));
            } else {
                let (dtype, bytes) = integers(&slot, noise).unwrap_or_else(|| ("BF16", bf16(&slot, hidden, noise)));
                tensors.push(Stored { name: slot.name, dtype, shape: slot.shape, bytes });
            }
        }
        Checkpoint { config, tensors, tokenizer: if let "mixtral" | "sarvam_moe" = name { "pieces" } else { "bytes" } }
    }

    pub fn write(&self, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join("config.json"), self.config.to_string()).unwrap();
        for file in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
            fs::copy(fixture(self.tokenizer).join(file), folder.join(file)).unwrap();
        }
        let mut header = json!({"__metadata__": {"format": "pt"}});
        let mut data = Vec::new();
        for Stored { name, dtype, shape, bytes } in &self.tensors {
            let offsets = [data.len(), data.len() + bytes.len()];
            header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
            data.extend_from_slice(bytes);
        }
        let header = header.to_string();
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
        fs::write(folder.join("model.safetensors"), file).unwrap();
    }
}

fn bf16(slot: &Slot, hidden: usize, noise: &mut Noise) -> Vec<u8> {
    let spread = 1.6 / (hidden as f32).sqrt();
    let value = |index| match (slot.centre, noise.next()) {
        (Some(centre), noise) => centre + 0.3 * noise,
        // The first four tokens get a logit of zero, so greedy text never ends by itself.
        _ if slot.name == "lm_head.weight" && index < 4 * hidden => 0.0,
        (None, noise) => spread * noise,
    };
    (0..slot.shape.iter().product())
        .map(value)
        .flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes())
        .collect()
}

/// The type and bytes of the tensors that hold no floats.
fn integers(slot: &Slot, noise: &mut Noise) -> Option<(&'static str, Vec<u8>)> {
    let count = slot.shape.iter().product();
    let longs = |values: &[u64]| ("I64", bytemuck::cast_slice(values).to_vec());
    Some(match slot.name.rsplit('_').next()? {
        "blocks" => ("U8", (0..count).map(|_| noise.byte()).collect()),
        // Some are large enough for the activation's clamps to matter.
        "scales" => ("U8", (0..count).map(|_| 120 + noise.byte() % 7).collect()),
        "multipliers" => longs(&[12_345_678_901_234_567, 9_876_543_210_987_653, 1_357_913_579_135_791]),
        "offsets" => longs(&[0, 1, 2, 3].map(|head| NGRAM_HEADS[..head].iter().sum())),
        "sizes" => longs(&NGRAM_HEADS),
        _ => return None,
    })
}

/// A matrix with every code but the two for NaN, and a scale for each block of 16 rows and 32 columns.
fn fp8(Slot { name, shape, .. }: Slot, noise: &mut Noise) -> [Stored; 2] {
    let grid = vec![shape[0] / 16, shape[1] / 32];
    let scales = (0..grid[0] * grid[1]).flat_map(|_| (1e-3 + 5e-4 * noise.next()).to_le_bytes()).collect();
    let scales = Stored { name: format!("{name}_scale_inv"), dtype: "F32", shape: grid, bytes: scales };
    let codes = (0..shape[0] * shape[1]).map(|_| noise.byte()).map(|code| code - u8::from(code & 127 == 127));
    [Stored { name, dtype: "F8_E4M3", bytes: codes.collect(), shape }, scales]
}

/// Writes the checkpoint `name` into `folder`.
pub fn write(name: &str, folder: &Path) {
    Checkpoint::new(name).write(folder);
}

/// Writes the checkpoint as `folder/NAME`, and converts it to `folder/NAME.gguf`.
pub fn model(name: &str, recipe: &str, folder: &Path) -> PathBuf {
    let source = folder.join(name);
    let output = folder.join(format!("{name}.gguf"));
    write(name, &source);
    particle()
        .args(["convert", "--type", recipe, "--source"])
        .arg(source)
        .arg("--output")
        .arg(&output)
        .assert()
        .success();
    output
}
