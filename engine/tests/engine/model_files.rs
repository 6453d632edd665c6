//! Split, damaged and foreign model files.

use std::path::Path;

use particle_engine::Model;
use particle_engine::Session;
use particle_engine::gguf::{Gguf, Metadata, Tensor, Value, Writer};
use particle_engine::pack::Layout;
use proptest::prelude::*;

use crate::common::{pass, session, settings, tiny, tiny_path};

/// Writes tensors of the tiny model, each with the bytes at its old offset.
fn write(path: &Path, metadata: &Metadata, tensors: &[Tensor]) {
    let bytes = std::fs::read(tiny_path()).unwrap();
    let mut writer = Writer::create(path, metadata, tensors).unwrap();
    tensors.iter().for_each(|tensor| writer.write(&bytes[tensor.offset..][..tensor.size()]).unwrap());
    writer.finish().unwrap();
}

/// Why the file that `make` writes is refused.
fn refusal(make: impl FnOnce(&Path)) -> String {
    let folder = tempfile::tempdir().unwrap();
    make(&folder.path().join("bad.gguf"));
    let message = Model::open(folder.path().join("bad.gguf")).err().expect("the file is refused").to_string();
    assert!(message.contains("bad.gguf: "), "{message}");
    message
}

fn edited(edit: impl FnOnce(&mut Metadata, &mut Vec<Tensor>)) -> String {
    let Gguf { mut metadata, mut tensors, .. } = Gguf::open(tiny_path()).unwrap();
    edit(&mut metadata, &mut tensors);
    refusal(|path| write(path, &metadata, &tensors))
}

/// Puts `value` at `distance` bytes after the first `marker`.
fn patched(marker: &str, distance: usize, value: &[u8]) -> String {
    let mut bytes = std::fs::read(tiny_path()).unwrap();
    let at =
        bytes.windows(marker.len()).position(|window| window == marker.as_bytes()).unwrap() + marker.len() + distance;
    bytes[at..at + value.len()].copy_from_slice(value);
    refusal(|path| std::fs::write(path, bytes).unwrap())
}

#[test]
fn any_shard_opens_the_whole_model_and_a_missing_one_is_named() {
    let gguf = Gguf::open(tiny_path()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = |shard: usize| folder.path().join(format!("tiny.gguf-{:05}-of-00003.gguf", shard + 1));
    for (shard, tensors) in gguf.tensors.chunks(gguf.tensors.len().div_ceil(3)).enumerate() {
        let mut metadata = if shard == 0 { gguf.metadata.clone() } else { Metadata::default() };
        metadata.set("split.no", shard as u16);
        metadata.set("split.count", 3u16);
        write(&path(shard), &metadata, tensors);
    }
    assert_eq!(Model::open(path(1)).unwrap().digest().unwrap(), tiny().digest().unwrap());
    let expected = pass(&mut session("")).unwrap();
    for (shard, text) in [(0, ""), (2, "expert-cache-slots=6")] {
        let mut session = Session::new(Model::open(path(shard)).unwrap(), &settings(text)).unwrap();
        assert!(pass(&mut session).unwrap() == expected);
    }
    std::fs::remove_file(path(1)).unwrap();
    assert!(Model::open(path(0)).err().unwrap().to_string().contains("00002-of-00003.gguf: No such file"));
}

#[test]
fn a_digest_follows_the_contents_and_not_the_files() {
    let folder = tempfile::tempdir().unwrap();
    let digest = |name: &str| Model::open(folder.path().join(name)).unwrap().digest().unwrap();
    let Gguf { mut metadata, mut tensors, .. } = Gguf::open(tiny_path()).unwrap();
    let original = tiny().digest().unwrap();

    Layout::new(tiny_path(), None).unwrap().write(&folder.path().join("pack"), false, &mut |_, _, _| {}).unwrap();
    assert_eq!(digest("pack"), original);
    tensors.reverse();
    metadata.set("general.alignment", 256u32);
    write(&folder.path().join("reordered"), &metadata, &tensors);
    assert_eq!(digest("reordered"), original);

    metadata.set("bailingmoe2.rope.freq_base", 123f32);
    write(&folder.path().join("retuned"), &metadata, &tensors);
    assert_ne!(digest("retuned"), original);
    for tensor in &tensors {
        let mut bytes = std::fs::read(tiny_path()).unwrap();
        bytes[tensor.offset + tensor.size() / 2] ^= 1;
        std::fs::write(folder.path().join("edited"), bytes).unwrap();
        assert_ne!(digest("edited"), original, "{}", tensor.name);
    }
}

#[test]
fn damaged_headers_are_refused_with_their_cause() {
    let whole = std::fs::read(tiny_path()).unwrap();
    let huge = u64::MAX.to_le_bytes();
    let cut = |len: usize| refusal(|path| std::fs::write(path, &whole[..len]).unwrap());
    for (message, cause) in [
        (cut(0), "is not a GGUF file"),
        (cut(3000), "truncated"),
        (cut(whole.len() - 40), "truncated"),
        (refusal(|path| std::fs::write(path, "<html>").unwrap()), "it starts with \"<html>\""),
        (patched("GGUF", 0, &[9]), "version 9"),
        (patched("GGUF", 4, &huge), "tensor count"),
        (patched("GGUF", 12, &huge), "metadata count"),
        (patched("tokenizer.ggml.tokens", 8, &huge), "`tokenizer.ggml.tokens`: the count"),
        (patched("token_embd.weight", 4, &[0; 8]), "impossible shape"),
        (patched("token_embd.weight", 12, &huge), "impossible shape"),
        (patched("token_embd.weight", 20, &[19]), "unsupported weight type IQ1_S"),
        (patched("output_norm.weight", 16, &[0; 8]), "overlaps"),
        (patched("output_norm.weight", 16, &huge), "not a multiple of the alignment"),
    ] {
        assert!(message.contains(cause), "{message} lacks {cause}");
    }
}

#[test]
fn a_zero_alignment_is_refused() {
    let Gguf { mut metadata, tensors, .. } = Gguf::open(tiny_path()).unwrap();
    metadata.set("general.alignment", 64u32);
    let message = refusal(|path| {
        write(path, &metadata, &tensors);
        let mut bytes = std::fs::read(path).unwrap();
        let at = bytes.windows(9).position(|window| window == b"alignment").unwrap();
        bytes[at + 13] = 0;
        std::fs::write(path, bytes).unwrap();
    });
    assert!(message.contains("`general.alignment`"), "{message}");
}

#[test]
fn models_that_cannot_be_run_rightly_are_refused_with_their_cause() {
    let set = |key: &str, value: Value| edited(|metadata, _| metadata.set(key, value));
    for (message, cause) in [
        (set("general.architecture", "mamba".into()), "`mamba`, which is not supported"),
        (set("bailingmoe2.block_count", 0u32.into()), "block_count` is 0"),
        (set("bailingmoe2.block_count", "four".into()), "block_count`"),
        (set("bailingmoe2.block_count", 5u32.into()), "`blk.4."),
        (set("bailingmoe2.embedding_length", 0u32.into()), "embedding_length` is 0"),
        (set("bailingmoe2.expert_used_count", 17u32.into()), "outside 1 to 16"),
        (set("bailingmoe2.expert_feed_forward_length", 512u32.into()), "but the metadata implies [256, 512, 16]"),
        (set("bailingmoe2.attention.causal", false.into()), "attention.causal` is false"),
        (set("prism.hadamard.version", 1u32.into()), "`prism.hadamard.version` says"),
        (set("bailingmoe2.attention.head_count_kv", vec![2, 2].into()), "has no entry 2"),
        (set("bailingmoe2.expert_used_count", vec![0, 6, 5, 6].into()), "differs between layers 1 and 2"),
        (set("bailingmoe2.expert_group_count", 3u32.into()), "does not divide 16 experts"),
        (set("bailingmoe2.expert_group_count", 4u32.into()), "expert_group_used_count` is 1, outside 2 to 4"),
        (set("bailingmoe2.rope.dimension_sections", vec![8; 4].into()), "a fourth section"),
        (set("bailingmoe2.rope.freq_base", f32::NAN.into()), "not a positive number"),
        (
            edited(|_, tensors| tensors.retain(|tensor| tensor.name != "blk.2.ffn_norm.weight")),
            "`blk.2.ffn_norm.weight` is missing",
        ),
        (
            edited(|_, tensors| tensors.push(Tensor { name: "blk.0.attn_norm.bias".into(), ..tensors[1].clone() })),
            "has no place",
        ),
        (edited(|_, tensors| tensors.push(tensors[1].clone())), "appears twice"),
    ] {
        assert!(message.contains(cause), "{message} lacks {cause}");
    }
}

#[test]
fn another_familys_key_and_a_list_of_equal_values_change_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let Gguf { mut metadata, tensors, .. } = Gguf::open(tiny_path()).unwrap();
    for key in ["logit_scale", "embedding_scale", "residual_scale", "attention.scale", "final_logit_softcapping"] {
        metadata.set(format!("bailingmoe2.{key}"), 4f32);
    }
    metadata.set("bailingmoe2.attention.sliding_window", 2u32);
    metadata.set("bailingmoe2.attention.head_count_kv", vec![2u32; 4]);
    metadata.set("bailingmoe2.expert_feed_forward_length", vec![0, 256, 256, 256]);
    write(&folder.path().join("m.gguf"), &metadata, &tensors);
    assert_eq!(Model::open(folder.path().join("m.gguf")).unwrap().config, Model::open(tiny_path()).unwrap().config);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_changed_header_byte_is_refused_by_name_or_runs(place: prop::sample::Index, byte: u8) {
        let mut bytes = std::fs::read(tiny_path()).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let header = Gguf::open(tiny_path()).unwrap().tensors[0].offset;
        // The hyperparameters are at the start and the tensor table at the end; the vocabulary lies between.
        let place = place.index(4000);
        bytes[if place < 1200 { place } else { header + 1200 - 1 - place }] = byte;
        std::fs::write(&file, bytes).unwrap();
        match Model::open(&file) {
            Err(error) => prop_assert!(error.to_string().starts_with(file.path().to_str().unwrap())),
            Ok(model) => prop_assert_eq!(Session::new(model, &settings("")).unwrap().feed(&[1, 2]).unwrap().len(), 512),
        }
    }
}
