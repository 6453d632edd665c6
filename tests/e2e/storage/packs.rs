//! `pack` and `verify`.

use std::fs;

use particle_engine::Model;
use particle_engine::pack::verify;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{PACK, Shed, scattered};

fn manifest(shed: &Shed) -> Value {
    serde_json::from_slice(&fs::read(shed.path("m.particle/manifest.json")).unwrap()).unwrap()
}

fn entry<'a>(manifest: &'a Value, name: &str) -> &'a Value {
    manifest["tensors"].as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap()
}

/// Replaces the manifest, with a checksum that fits it.
fn reseal(shed: &Shed, manifest: &Value) {
    let text = manifest.to_string();
    let sum: String = Sha256::digest(&text).iter().map(|byte| format!("{byte:02x}")).collect();
    fs::write(shed.path("m.particle/manifest.json"), text).unwrap();
    fs::write(shed.path("m.particle/manifest.sha256"), format!("{sum}  manifest.json\n")).unwrap();
}

fn add_tokenizer(shed: &Shed) {
    fs::create_dir(shed.path("tokenizer")).unwrap();
    fs::write(shed.path("tokenizer/tokenizer.json"), "\u{feff}{ }\r\n").unwrap();
    fs::write(shed.path("tokenizer/model.safetensors"), "weights").unwrap();
}

#[test]
fn a_pack_runs_with_its_gguf_gone_and_gives_the_same_logits() {
    let shed = Shed::packed();
    let expected = shed.logits("--model m.gguf").0;
    fs::remove_file(shed.path("m.gguf")).unwrap();
    for options in ["", "--expert-cache-slots 6", "--expert-cache-slots 9 --io mmap --prefill-chunk 5"] {
        assert!(shed.logits(&format!("--model m.particle {options}")).0 == expected, "{options}");
    }
    shed.refuses("logits --model m.particle --out m.particle/manifest.json", "the model");
}

#[test]
fn the_plan_is_exact_and_writes_nothing() {
    let shed = Shed::new();
    add_tokenizer(&shed);
    let before = shed.contents("");
    let plan = shed.ok("pack --source m.gguf --plan --json");
    assert!(shed.contents("") == before);
    assert_eq!(shed.ok("pack --source m.gguf").trim(), "m.particle");
    assert!(shed.contents("")[std::path::Path::new("m.gguf")] == before[std::path::Path::new("m.gguf")]);
    let plan: Value = serde_json::from_str(&plan).unwrap();
    for part in ["common", "embeddings", "experts"] {
        assert_eq!(plan[part], shed.size(&format!("m.particle/{part}.bin")));
    }
    assert_eq!(plan["total"], shed.contents("m.particle").values().map(Vec::len).sum::<usize>());
    let copied = Vec::from_iter(shed.contents("m.particle/tokenizer"));
    assert_eq!(copied, [("tokenizer.json".into(), "\u{feff}{ }\r\n".into())]);
}

/// Reads the pack by its specification, without the loader.
#[test]
fn the_files_are_as_the_format_says() {
    let shed = Shed::packed();
    let source = Model::open(shed.path("m.gguf")).unwrap();
    let manifest = manifest(&shed);
    let files = shed.contents("m.particle");
    let mut checksums = Vec::new();
    let file = |name: &str| &files[std::path::Path::new(name)];
    for tensor in &source.gguf.tensors {
        let count = if tensor.name.contains("_exps") { tensor.shape[2] } else { 1 };
        for (expert, bytes) in source.gguf.matrix(tensor).bytes().chunks(tensor.size() / count).enumerate() {
            let entry = entry(&manifest, &tensor.name.replace("_exps", &format!(".{expert}")));
            let offset = entry["offset"].as_u64().unwrap() as usize;
            assert!(offset.is_multiple_of(16384) && file(entry["file"].as_str().unwrap())[offset..].starts_with(bytes));
            checksums.extend(
                bytes
                    .chunks(256 << 10)
                    .flat_map(|piece| Sha256::digest(Vec::from_iter(piece.chunks(16384).flat_map(Sha256::digest)))),
            );
        }
    }
    assert!(*file("checksums.bin") == checksums);
    let offset = |name: &str| entry(&manifest, &format!("blk.1.ffn_{name}.weight"))["offset"].clone();
    assert_eq!(["gate.0", "up.0", "down.0", "gate.1"].map(offset), [0, 49152, 98304, 147456]);
}

#[test]
fn verify_finds_a_flipped_bit_anywhere() {
    let shed = Shed::new();
    add_tokenizer(&shed);
    shed.ok(PACK);
    let damage = || verify(&shed.path("m.particle"), &mut |_, _, _| {}).unwrap();
    for (name, bytes) in shed.contents("m.particle") {
        let name = format!("m.particle/{}", name.display());
        let last = bytes.len() as u64 * 8 - 1;
        for bit in scattered().take(10).map(|share| (share * last as f64) as u64).chain([0, last]) {
            shed.flip(&name, bit);
            assert_eq!(damage().len(), 1, "bit {bit} of {name}");
            shed.flip(&name, bit);
        }
    }
    assert_eq!(damage(), []);
}

#[test]
fn verify_names_each_damaged_tensor_and_expert() {
    let shed = Shed::packed();
    assert!(shed.ok("verify m.particle").contains("intact"));
    let manifest = manifest(&shed);
    for name in ["blk.2.ffn_up.7.weight", "output.weight"] {
        let entry = entry(&manifest, name);
        shed.flip(&format!("m.particle/{}", entry["file"].as_str().unwrap()), 8 * entry["offset"].as_u64().unwrap());
    }
    let experts = fs::File::options().write(true).open(shed.path("m.particle/experts.bin")).unwrap();
    experts.set_len(shed.size("m.particle/experts.bin") - 20_000).unwrap();
    let run = shed.command("verify m.particle").assert().code(1);
    let lines = String::from_utf8_lossy(&run.get_output().stdout).into_owned();
    let named: Vec<_> = lines.lines().map(|line| line.split(": ").nth(1).unwrap()).collect();
    let experts = ["expert 7 of layer 2 (blk.2.ffn_up.7.weight)", "expert 15 of layer 3 (blk.3.ffn_down.15.weight)"];
    assert_eq!(named, ["experts.bin", "tensor output.weight", experts[0], experts[1]]);
    shed.refuses("bench --model m.particle", "experts.bin: has");
    shed.refuses("verify m.gguf", "is not a pack");
    shed.refuses("verify .", "no pack");
}

#[test]
fn an_index_that_leads_outside_the_pack_is_refused() {
    let shed = Shed::packed();
    let intact = manifest(&shed);
    let asset = |path: &str| json!([{ "path": path, "bytes": 0, "sha256": "" }]);
    for (place, value, words) in [
        ("/metadata/path", json!("../m.gguf"), "leads outside"),
        ("/checksums/path", json!(shed.path("m.gguf")), "leads outside"),
        ("/tokenizer", asset("tokenizer/../../m.gguf"), "leads outside"),
        ("/tokenizer", asset("tokenizer/.."), "leads outside"),
        ("/tensors/1/file", json!("../m.gguf"), "../m.gguf"),
        ("/tensors/0/offset", json!(u64::MAX - 16383), "has offset"),
        ("/tensors/2/offset", json!(0), "has offset"),
        ("/tensors/0/shape", json!([256, 1u64 << 62]), "impossible shape"),
        ("/tensors/0/shape", json!([]), "impossible shape"),
        ("/tensors/0/shape", json!([256, 1 << 20]), "the tensors need"),
        ("/version", json!(2), "version 2"),
    ] {
        let mut changed = intact.clone();
        *changed.pointer_mut(place).unwrap() = value;
        reseal(&shed, &changed);
        shed.refuses("bench --model m.particle", words);
        shed.refuses("verify m.particle", words);
    }
    reseal(&shed, &intact);
    fs::rename(shed.path("m.particle/common.bin"), shed.path("common.bin")).unwrap();
    std::os::unix::fs::symlink("../common.bin", shed.path("m.particle/common.bin")).unwrap();
    shed.refuses("bench --model m.particle", "leads outside the pack");
}

#[test]
fn nothing_that_exists_is_overwritten() {
    let shed = Shed::packed();
    shed.ok("synth tiny --seed 2 --out other.gguf");
    fs::create_dir(shed.path("x.particle.partial")).unwrap();
    fs::write(shed.path("x.particle.partial/notes"), "mine").unwrap();
    let before = shed.contents("");
    shed.refuses(PACK, "already exists");
    shed.refuses("pack --source other.gguf --output m.particle --resume", "made from another source");
    shed.refuses("pack --source m.gguf --output m.gguf --resume", "already exists");
    shed.refuses("pack --source m.gguf --output x.particle --resume", "not an unfinished pack");
    shed.refuses("pack --source m.particle --output y.particle", "is a pack already");
    shed.ok(&format!("{PACK} --resume"));
    assert!(shed.contents("") == before);
}
