//! A SentencePiece vocabulary that can spell any text: three markers, all bytes, then ever longer runs of letters.

use crate::formats::gguf::Metadata;

const LETTERS: &str = "▁etaoinshrdlcumwfgypbvkjxqz";
const TEMPLATE: &str = "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\
    {{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}";

// GGUF's token types.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const BYTE: i32 = 6;

pub fn metadata(size: usize) -> Metadata {
    let markers =
        [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL)].map(|(text, kind)| (text.to_string(), kind));
    let bytes = (0..=255u8).map(|byte| (format!("<0x{byte:02X}>"), BYTE));
    let words = (1..).map(|number| (word(number), NORMAL));
    let (tokens, kinds): (Vec<_>, Vec<_>) = markers.into_iter().chain(bytes).chain(words).take(size).unzip();
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.scores", (0..size).map(|rank| -(rank as f32)).collect::<Vec<_>>());
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", kinds);
    metadata.set("tokenizer.ggml.bos_token_id", 1u32);
    metadata.set("tokenizer.ggml.eos_token_id", 2u32);
    metadata.set("tokenizer.chat_template", TEMPLATE);
    metadata
}

/// `number` in bijective base 27, so that every word's prefixes come before it.
fn word(mut number: usize) -> String {
    let mut word = String::new();
    while number > 0 {
        word.insert(0, LETTERS.chars().nth((number - 1) % 27).unwrap_or('z'));
        number = (number - 1) / 27;
    }
    word
}
