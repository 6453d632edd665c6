//! The steps of a `tokenizer.json`. One that is not understood is refused, since passing over it would give other IDs
//! than the model learnt.

use serde_json::Value;

use super::splitting::{DIGIT, GPT2, Splitting};
use super::table::{Prefix, SPACE, Scheme};

/// The error is the cause; the caller adds the file.
type Followed<T> = Result<T, String>;

/// The steps of a component, which is absent, one step, or a sequence under `key`.
fn steps<'a>(component: &'a Value, key: &str) -> Vec<&'a Value> {
    match component[key].as_array() {
        Some(sequence) => sequence.iter().flat_map(|step| steps(step, key)).collect(),
        None => Vec::from_iter((!component.is_null()).then_some(component)),
    }
}

fn before_merging<'a>(normalizer: &'a Value, pre_tokenizer: &'a Value) -> Vec<(&'static str, &'a Value)> {
    let normalizers = steps(normalizer, "normalizers").into_iter().map(|step| ("normalizer", step));
    normalizers.chain(steps(pre_tokenizer, "pretokenizers").into_iter().map(|step| ("pre_tokenizer", step))).collect()
}

fn unsupported(component: &str, step: &Value) -> String {
    format!("`{component}` has the step {:.400}, which is not supported", step.to_string())
}

/// For a model with byte fallback.
pub fn pieces(normalizer: &Value, pre_tokenizer: &Value) -> Followed<Scheme> {
    let mut prefix = Prefix::None;
    let mut spaces_are_gone = false;
    for (component, step) in before_merging(normalizer, pre_tokenizer) {
        let is_of_spaces = step["pattern"]["String"] == " ";
        match step["type"].as_str().unwrap_or_default() {
            "Replace" if is_of_spaces && step["content"] == SPACE => spaces_are_gone = true,
            "Split" if is_of_spaces && spaces_are_gone && step["invert"] != true => {}
            "Prepend" if step["prepend"] == SPACE && prefix == Prefix::None => prefix = Prefix::Every,
            "Metaspace" if step["replacement"] == SPACE && step["split"] == false && prefix == Prefix::None => {
                spaces_are_gone = true;
                prefix = match step["prepend_scheme"].as_str() {
                    _ if step["add_prefix_space"] == false => Prefix::None,
                    Some("never") => Prefix::None,
                    Some("first") => Prefix::First,
                    Some("always") | None => Prefix::Always,
                    Some(_) => return Err(unsupported(component, step)),
                }
            }
            _ => return Err(unsupported(component, step)),
        }
    }
    let spaces_stay = || format!("`model.byte_fallback` is supported only with a step that turns spaces into {SPACE}");
    spaces_are_gone.then_some(Scheme::Pieces(prefix)).ok_or_else(spaces_stay)
}

/// For a model without byte fallback.
pub fn bytes(normalizer: &Value, pre_tokenizer: &Value, whole_words: bool) -> Followed<Scheme> {
    let mut patterns = Vec::new();
    let mut nfc = false;
    let mut is_bytes = false;
    for (component, step) in before_merging(normalizer, pre_tokenizer) {
        match (step["type"].as_str().unwrap_or_default(), step["pattern"]["Regex"].as_str()) {
            // It would see the text in GPT-2's alphabet.
            _ if is_bytes => return Err(unsupported(component, step)),
            ("NFC", _) => nfc = true,
            ("Digits", _) if step["individual_digits"] == true => patterns.push(DIGIT),
            ("Split", Some(pattern)) if isolates(step, pattern) => patterns.push(pattern),
            ("ByteLevel", _) if component == "pre_tokenizer" && step["add_prefix_space"] != true => {
                patterns.extend((step["use_regex"] != false).then_some(GPT2));
                is_bytes = true;
            }
            _ => return Err(unsupported(component, step)),
        }
    }
    if !is_bytes {
        return Err("a model needs `byte_fallback`, or a ByteLevel step in `pre_tokenizer`".into());
    }
    let unknown = || format!("`pre_tokenizer` splits words in a way that is not supported: {pre_tokenizer}");
    let known = Splitting::cutting_by(&patterns).ok_or_else(unknown)?;
    Ok(Scheme::Bytes(Splitting { nfc, whole_words, ..known }))
}

/// Whether a `Split` step makes a word of each match and loses nothing.
fn isolates(step: &Value, pattern: &str) -> bool {
    let leaves_no_gaps = || Splitting::cutting_by(&[pattern]).is_some();
    step["behavior"] == "Isolated" || step["behavior"] == "Removed" && step["invert"] == true && leaves_no_gaps()
}

/// The token that `post_processor` puts before a text.
pub fn opening(post_processor: &Value) -> Followed<Option<u64>> {
    let mut opening = None;
    for step in steps(post_processor, "processors") {
        let id = |part: &Value| match step["special_tokens"][part["SpecialToken"]["id"].as_str()?]["ids"].as_array()?[..]
        {
            [ref id] => id.as_u64(),
            _ => None,
        };
        match (step["type"].as_str(), step["single"].as_array().map(Vec::as_slice)) {
            (Some("ByteLevel"), _) | (Some("TemplateProcessing"), Some([_])) => {}
            (Some("TemplateProcessing"), Some([first, _])) if opening.is_none() && id(first).is_some() => {
                opening = id(first);
            }
            _ => return Err(unsupported("post_processor", step)),
        }
    }
    Ok(opening)
}
