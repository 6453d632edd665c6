//! Which of a repository's files make up the model that was asked for.

use std::collections::BTreeMap;

use crate::sources::convert::Recipe;

pub const DEFAULT_QUANT: &str = "Q4_K_M";

const REQUIRED: [&str; 3] = ["config.json", "tokenizer.json", "tokenizer_config.json"];
const OPTIONAL: [&str; 5] = [
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "model.safetensors.index.json",
];

/// Names of the small models that guess tokens for the real one. In the middle of a file's name, all but the first
/// may also mean a whole model that includes one.
const DRAFTS: [&str; 6] = ["draft", "mtp", "eagle", "eagle3", "dflash", "dspark"];

/// The size of each file, by its path.
pub type Listing = BTreeMap<String, u64>;

#[derive(Debug, PartialEq)]
pub enum Choice {
    /// The shards of a GGUF, in order.
    Gguf(Vec<String>),
    /// A checkpoint to convert.
    Checkpoint(Vec<String>, Recipe),
}

impl Choice {
    pub fn files(&self) -> &[String] {
        let (Self::Gguf(files) | Self::Checkpoint(files, _)) = self;
        files
    }
}

/// A GGUF of type `quant`, or else a checkpoint that can be converted to it. With no `quant`, the default
/// type, or else the only GGUF. The error says what there is instead.
pub fn choose(listing: &Listing, quant: Option<&str>) -> Result<Choice, String> {
    let wanted = quant.unwrap_or(DEFAULT_QUANT);
    let mut models: Vec<_> =
        listing.keys().filter(|path| is_model(path)).filter_map(|path| shards(path, listing)).collect();
    if !models.iter().all(|shards| has_word(&shards[0], DRAFTS[0])) {
        models.retain(|shards| !has_word(&shards[0], DRAFTS[0]));
    }
    let size = |shards: &[String]| shards.iter().fold(0u64, |total, shard| total.saturating_add(listing[shard]));
    let named = || models.iter().filter(|shards| has_word(&shards[0], wanted));
    // Files of one type differ little in size, so one far smaller is something else, whatever its name.
    let least = named().map(|shards| size(shards) / 4).max().unwrap_or(0);
    let plainness = |path: &str| (DRAFTS.iter().any(|word| has_word(path, word)), path.len());
    let named = named().filter(|shards| size(shards) >= least).min_by_key(|shards| plainness(&shards[0]));
    if let Some(shards) = named.or(models.first().filter(|_| quant.is_none() && models.len() == 1)) {
        return Ok(Choice::Gguf(shards.clone()));
    }
    let firsts: Vec<&str> = models.iter().map(|shards| shards[0].as_str()).collect();
    match (checkpoint(listing), wanted.parse()) {
        (Ok(files), Ok(recipe)) => Ok(Choice::Checkpoint(files, recipe)),
        _ if !firsts.is_empty() => Err(format!("no {wanted} file; put `:TYPE` of one of these: {}", firsts.join(", "))),
        (Ok(_), Err(error)) => Err(error.to_string()),
        (Err(lack), _) => Err(format!("no GGUF file, and {lack}")),
    }
}

/// Whether `path` is a GGUF, and by its name no projector, draft or importance matrix.
fn is_model(path: &str) -> bool {
    let path = path.to_lowercase();
    let Some(stem) = path.strip_suffix(".gguf") else { return false };
    let name = stem.rsplit('/').next().unwrap_or(stem);
    let first_word = name.split(['-', '_', '.']).next().unwrap_or(name);
    let is_draft = stem.split('/').chain([first_word]).any(|part| DRAFTS.contains(&part));
    let is_type = |word: &str| {
        let digits = ["q", "iq", "f", "fp", "bf", "mxfp"].iter().filter_map(|start| word.strip_prefix(start));
        digits.into_iter().any(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
    };
    let is_matrix = name.contains("imatrix") && !name.split(['-', '_', '.']).any(is_type);
    !(is_draft || is_matrix || stem.contains("mmproj") || has_word(name, "projector"))
}

/// The files of a safetensors checkpoint. The weights come last, so a snapshot that has them has the rest.
pub fn checkpoint(listing: &Listing) -> Result<Vec<String>, String> {
    let is_weights =
        |path: &&String| path.starts_with("model") && path.ends_with(".safetensors") && !path.contains('/');
    let weights = listing.keys().filter(is_weights).find_map(|path| shards(path, listing));
    let weights = weights.ok_or("no safetensors weights")?;
    let present = |name: &&str| listing.contains_key(*name);
    match REQUIRED.iter().find(|name| !present(name)) {
        Some(missing) => Err(format!("no {missing} beside the safetensors weights")),
        None => Ok(REQUIRED.into_iter().chain(OPTIONAL).filter(present).map(String::from).chain(weights).collect()),
    }
}

/// The file itself, or all of `STEM-00001-of-0000N.EXT` if it is the first of them and none is missing.
fn shards(path: &str, listing: &Listing) -> Option<Vec<String>> {
    let numbered = || {
        let (head, tail) = path.rsplit_once("-of-")?;
        let (stem, number) = head.rsplit_once('-')?;
        Some((stem, number.len(), number.parse::<u32>().ok()?, tail.split_once('.')?.0.parse::<u32>().ok()?, tail))
    };
    match numbered() {
        None => Some(vec![path.to_owned()]),
        Some((stem, width, 1, count @ 1.., tail)) => (1..=count)
            .map(|number| {
                Some(format!("{stem}-{number:0width$}-of-{tail}")).filter(|shard| listing.contains_key(shard))
            })
            .collect(),
        Some(_) => None,
    }
}

/// Whether `word` stands alone in `path`, in any case: `F16` is not in `BF16`, nor `Q4_K` in `Q4_K_M`.
fn has_word(path: &str, word: &str) -> bool {
    let path = path.to_lowercase();
    let word = word.to_lowercase();
    path.match_indices(&word).any(|(start, _)| {
        !path[..start].ends_with(char::is_alphanumeric)
            && !path[start + word.len()..].starts_with(|next: char| next.is_alphanumeric() || next == '_')
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pick(listing: &str, quant: Option<&str>) -> Result<String, String> {
        let sized =
            |file: &str| file.split_once('=').map_or((file.into(), 100), |it| (it.0.into(), it.1.parse().unwrap()));
        choose(&listing.split(' ').map(sized).collect(), quant).map(|choice| choice.files().join(" "))
    }

    #[test]
    fn a_type_is_matched_as_a_whole_word() {
        let listing = "m-BF16.gguf mmproj-f16.gguf m.f16.gguf m-UD-Q4_K_M.gguf m-Q4_K_M.gguf";
        assert_eq!(pick(listing, None).unwrap(), "m-Q4_K_M.gguf");
        assert_eq!(pick(listing, Some("F16")).unwrap(), "m.f16.gguf");
        assert!(pick(listing, Some("Q4_K")).unwrap_err().contains("m-BF16.gguf"));
        assert_eq!(pick("README.md m-Q8_0.gguf", None).unwrap(), "m-Q8_0.gguf");
    }

    #[test]
    fn the_model_is_taken_and_not_what_lies_beside_it() {
        for model in ["Big-Model-Instruct-Q4_K_M.gguf", "imatrix/big-Q4_K_M.gguf", "big-model-Q4_K_M-imatrix.gguf"] {
            for other in ["mtp-m-", "draft/d-", "MTP/m-", "m-draft-", "m-MTP-", "eagle3_", "m.mmproj-"] {
                assert_eq!(pick(&format!("{model} {other}Q4_K_M.gguf"), None).unwrap(), model);
            }
            assert_eq!(pick(&format!("{model} s-Q4_K_M.gguf=5"), None).unwrap(), model);
        }
        assert_eq!(pick("m-MTP-Q8_0.gguf m.imatrix.gguf imatrix_unsloth.gguf", None).unwrap(), "m-MTP-Q8_0.gguf");
        assert!(pick("m-Q2_K.gguf mtp-m-Q8_0.gguf m-draft-Q8_0.gguf", Some("Q8_0")).unwrap_err().contains("no Q8_0"));
    }

    #[test]
    fn shards_come_whole_or_not_at_all() {
        let shards = "s-Q4_K_M.gguf-00001-of-00002.gguf s-Q4_K_M.gguf-00002-of-00002.gguf";
        assert_eq!(pick(shards, None).unwrap(), shards);
        assert!(pick("s-Q4_K_M.gguf-00001-of-00002.gguf", None).is_err());
    }

    #[test]
    fn a_checkpoint_is_the_fallback() {
        let files = "config.json tokenizer.json tokenizer_config.json model.safetensors";
        assert_eq!(pick(&format!("onnx/model.safetensors m-Q2_K.gguf {files}"), Some("q8_0")).unwrap(), files);
        assert!(pick("config.json model.safetensors", None).unwrap_err().contains("no tokenizer.json"));
    }
}
