//! Token IDs and rendered chats against Hugging Face's, which `tests/fixtures/make_text.py` records.

use std::fs;
use std::path::Path;

use assert_cmd::Command;
use particle_engine::chat::Template;
use particle_engine::gguf::{Gguf, Metadata};
use particle_engine::{Message, Tokenizer};
use serde_json::{Value, json};

use super::checkpoint::{self, fixture};
use crate::common::{particle, refusal, stdout};

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn expected(kind: &str) -> Value {
    read_json(&fixture(kind).join("expected.json"))
}

/// Writes a checkpoint whose `tokenizer.json` is that of `kind`, changed by `patch`, and gives the command to convert it.
fn conversion(kind: &str, patch: &Value, folder: &Path) -> Command {
    checkpoint::write(if kind == "pieces" { "mixtral" } else { "llama" }, folder);
    let mut file = read_json(&folder.join("tokenizer.json"));
    for (pointer, value) in patch.as_object().unwrap() {
        *file.pointer_mut(pointer).unwrap() = value.clone();
    }
    fs::write(folder.join("tokenizer.json"), file.to_string()).unwrap();
    let mut command = particle();
    command.current_dir(folder).args("convert --source . --output m.gguf --type BF16".split(' '));
    command
}

fn model(kind: &str, patch: &Value) -> Gguf {
    let folder = tempfile::tempdir().unwrap();
    conversion(kind, patch, folder.path()).assert().success();
    Gguf::open(folder.path().join("m.gguf")).unwrap()
}

fn check_ids(tokenizer: &Tokenizer, expected: &Value, family: &str, label: &str) {
    for (index, text) in expected["texts"].as_array().unwrap().iter().enumerate() {
        let text = text.as_str().unwrap();
        let ids = tokenizer.encode(text).unwrap();
        assert_eq!(json!(ids), expected["families"][family]["ids"][index], "{label}: {text:?}");
        if let "sarvam" | "granite" = family {
            let bytes: Vec<u8> = ids.iter().flat_map(|&id| tokenizer.bytes(id)).copied().collect();
            let spaced = if family == "sarvam" { text.replace('▁', " ") } else { text.into() };
            assert_eq!(String::from_utf8(bytes).unwrap(), spaced, "{label}");
        }
    }
}

#[test]
fn ids_equal_hugging_faces_in_every_family() {
    for kind in ["pieces", "bytes"] {
        let expected = expected(kind);
        for (family, case) in expected["families"].as_object().unwrap() {
            check_ids(&Tokenizer::from_gguf(&model(kind, &case["patch"])).unwrap(), &expected, family, family);
        }
    }
}

#[test]
fn chats_equal_apply_chat_templates() {
    for kind in ["pieces", "bytes"] {
        let template = Tokenizer::from_gguf(&model(kind, &json!({}))).unwrap().template().unwrap();
        for chat in expected(kind)["chats"].as_array().unwrap() {
            let messages: Vec<Message> = serde_json::from_value(chat["messages"].clone()).unwrap();
            let text =
                template.render(&messages, chat["enable_thinking"] == true, chat["add_generation_prompt"] == true);
            assert_eq!(text.unwrap(), chat["text"]);
        }
    }
}

#[test]
fn templates_behave_as_jinja2s() {
    let snippets = read_json(&fixture("snippets.json"));
    for (source, text) in snippets["texts"].as_object().unwrap() {
        let template = Template::new(source, "", "").unwrap();
        assert_eq!(template.render_with(snippets["variables"].as_object().unwrap()).unwrap(), *text);
    }
}

#[test]
fn what_cannot_be_followed_in_a_tokenizer_json_is_refused_by_name() {
    let closing =
        json!({"type": "TemplateProcessing", "single": [{"Sequence": {}}, {"SpecialToken": {"id": "<eos>"}}]});
    for (kind, patch, cause) in [
        ("pieces", json!({"/normalizer/content": "_"}), "`normalizer` has the step"),
        ("pieces", json!({"/normalizer": null}), "turns spaces into"),
        ("pieces", json!({"/model/ignore_merges": true}), "`model.ignore_merges`"),
        ("bytes", json!({"/model": {"type": "Unigram", "vocab": []}}), "`model.type` is `Unigram`"),
        ("bytes", json!({"/model/end_of_word_suffix": "</w>"}), "`model.end_of_word_suffix`"),
        ("bytes", json!({"/pre_tokenizer/add_prefix_space": true}), "`pre_tokenizer` has the step"),
        ("bytes", json!({"/post_processor": closing}), "`post_processor` has the step"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let message = refusal(&mut conversion(kind, &patch, folder.path()));
        assert!(message.contains("tokenizer.json: ") && message.contains(cause), "{message}");
    }
}

#[test]
fn every_eos_id_of_a_checkpoint_ends_a_reply() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = conversion("bytes", &json!({}), folder.path());
    let mut config = read_json(&folder.path().join("config.json"));
    config["eos_token_id"] = json!([4, 9]);
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    fs::write(folder.path().join("generation_config.json"), "\u{feff}{\"eos_token_id\": [4, 5, 6, 7]}\r\n").unwrap();
    command.assert().success();
    let tokenizer = Tokenizer::from_gguf(&Gguf::open(folder.path().join("m.gguf")).unwrap()).unwrap();
    assert_eq!(Vec::from_iter((0..512).filter(|&id| tokenizer.is_end(id))), [0, 3, 4, 5, 6, 7, 9]);
}

#[test]
fn a_gguf_that_does_not_say_how_words_split_gets_a_warning() {
    let folder = tempfile::tempdir().unwrap();
    conversion("bytes", &json!({}), folder.path()).assert().success();
    let path = folder.path().join("m.gguf");
    let warning = || {
        let output = particle().args(["tokenize", "--prompt", "a", "--model"]).arg(&path).unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    assert_eq!(warning(), "");
    let mut bytes = fs::read(&path).unwrap();
    let key = b"tokenizer.ggml.pre";
    let at = bytes.windows(key.len()).position(|window| window == key).unwrap();
    bytes[at] = b'_';
    fs::write(&path, bytes).unwrap();
    assert!(warning().contains("`tokenizer.ggml.pre` does not say"));
}

/// As GPT-2 spells bytes.
pub fn in_alphabet(bytes: &[u8]) -> String {
    let hidden: Vec<u8> = (0..=32).chain(127..=160).chain([173]).collect();
    let code = |byte: u8| hidden.iter().position(|&it| it == byte).map_or(byte.into(), |index| 256 + index as u32);
    bytes.iter().filter_map(|&byte| char::from_u32(code(byte))).collect()
}

#[test]
fn all_three_spellings_of_sarvams_vocabulary_read_alike() {
    let mut gguf = model("pieces", &json!({}));
    let converted = gguf.metadata.clone();
    let key = |name: &str| format!("tokenizer.ggml.{name}");
    let list = |name| converted.require::<&[String]>(&key(name)).unwrap();
    let kinds: &[i32] = converted.require(&key("token_type")).unwrap();
    let as_gpt2 = |metadata: &mut Metadata, spell: fn(&str) -> String| {
        let token = |(token, &kind): (&String, _)| if kind == 1 { spell(token) } else { token.replace('▁', " ") };
        let merge = |merge: &String| merge.split(' ').map(spell).collect::<Vec<_>>().join(" ");
        metadata.set(key("model"), "gpt2");
        metadata.set(key("pre"), "sarvam-moe");
        metadata.set(key("tokens"), list("tokens").iter().zip(kinds).map(token).collect::<Vec<_>>());
        metadata.set(key("merges"), list("merges").iter().map(merge).collect::<Vec<_>>());
        metadata.set(key("token_type"), kinds.iter().map(|&kind| if kind == 6 { 1 } else { kind }).collect::<Vec<_>>());
    };
    for form in ["alphabet", "raw", "scores"] {
        gguf.metadata = converted.clone();
        match form {
            "alphabet" => as_gpt2(&mut gguf.metadata, |piece| in_alphabet(piece.replace('▁', " ").as_bytes())),
            "raw" => as_gpt2(&mut gguf.metadata, str::to_owned),
            _ => {}
        }
        for absent in [if form == "scores" { "merges" } else { "scores" }, "add_space_prefix", "add_bos_token"] {
            gguf.metadata.entries.remove(&key(absent)).unwrap();
        }
        for folder in [None, Some(fixture("pieces"))] {
            let tokenizer = Tokenizer::for_model(&gguf, folder.as_deref()).unwrap();
            check_ids(&tokenizer, &expected("pieces"), "sarvam", form);
            assert_eq!(Vec::from_iter((0..512).filter(|&id| tokenizer.is_end(id))), [0, 3]);
        }
    }
}

#[test]
fn a_tokenizer_folder_must_agree_on_every_token() {
    let folder = tempfile::tempdir().unwrap();
    checkpoint::model("llama", "BF16", folder.path());
    let tokenize = |flags: &str| {
        let mut command = particle();
        command.current_dir(&folder).args("tokenize --model llama.gguf --prompt".split(' ')).arg("Hello world");
        command.args(flags.split_whitespace());
        command
    };
    let ids = expected("bytes")["families"]["granite"]["ids"][7].to_string().replace(',', " ");
    assert_eq!(stdout(&mut tokenize("")).trim_end(), ids.trim_matches(['[', ']']));
    assert_eq!(stdout(&mut tokenize("--tokenizer llama")), stdout(&mut tokenize("")));

    let mut file = read_json(&fixture("bytes/tokenizer.json"));
    let vocabulary = &mut file["model"]["vocab"];
    (vocabulary["a"], vocabulary["b"]) = (vocabulary["b"].clone(), vocabulary["a"].clone());
    fs::create_dir(folder.path().join("tokenizer")).unwrap();
    fs::write(folder.path().join("tokenizer/tokenizer.json"), file.to_string()).unwrap();
    assert!(refusal(&mut tokenize("")).contains(r#"is "b", but "a" in the GGUF"#));
    assert!(refusal(&mut tokenize("--tokenizer absent")).contains("absent"));
}

#[test]
fn a_huge_word_and_a_huge_text_come_back_whole() {
    for kind in ["pieces", "bytes"] {
        let tokenizer = Tokenizer::from_gguf(&model(kind, &json!({}))).unwrap();
        for text in ["there".repeat(26_215), "the नदी runs 🦀\n".repeat(50_000)] {
            let ids = tokenizer.encode(&text).unwrap();
            assert!(ids.iter().flat_map(|&id| tokenizer.bytes(id)).eq(text.as_bytes()));
        }
    }
}
