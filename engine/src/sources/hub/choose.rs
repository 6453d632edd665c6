//! Which of a repository's files make up the model that was asked for.

use crate::sources::convert::Recipe;

pub const DEFAULT_QUANT: &str = "Q4_K_M";

const REQUIRED: [&str; 3] = ["config.json", "tokenizer.json", "tokenizer_config.json"];
const OPTIONAL: [&str; 3] = ["generation_config.json", "chat_template.jinja", "model.safetensors.index.json"];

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
pub fn choose(paths: &[String], quant: Option<&str>) -> Result<Choice, String> {
    let wanted = quant.unwrap_or(DEFAULT_QUANT);
    let is_model = |path: &str| path.ends_with(".gguf") && !path.contains("mmproj") && !path.contains("imatrix");
    let models: Vec<_> = paths.iter().filter(|path| is_model(path)).filter_map(|path| shards(path, paths)).collect();
    let named = models.iter().filter(|shards| has_word(&shards[0], wanted)).min_by_key(|shards| shards[0].len());
    if let Some(shards) = named.or(models.first().filter(|_| quant.is_none() && models.len() == 1)) {
        return Ok(Choice::Gguf(shards.clone()));
    }
    let firsts: Vec<&str> = models.iter().map(|shards| shards[0].as_str()).collect();
    match (checkpoint(paths), wanted.parse()) {
        (Ok(files), Ok(recipe)) => Ok(Choice::Checkpoint(files, recipe)),
        _ if !firsts.is_empty() => Err(format!("no {wanted} file; put `:TYPE` of one of these: {}", firsts.join(", "))),
        (Ok(_), Err(error)) => Err(error.to_string()),
        (Err(lack), _) => Err(format!("no GGUF file, and {lack}")),
    }
}

/// The files of a safetensors checkpoint. The weights come last, so a snapshot that has them has the rest.
pub fn checkpoint(paths: &[String]) -> Result<Vec<String>, String> {
    let is_weights =
        |path: &&String| path.starts_with("model") && path.ends_with(".safetensors") && !path.contains('/');
    let weights = paths.iter().filter(is_weights).find_map(|path| shards(path, paths));
    let weights = weights.ok_or("no safetensors weights")?;
    let present = |name: &&str| paths.iter().any(|path| path == name);
    match REQUIRED.iter().find(|name| !present(name)) {
        Some(missing) => Err(format!("no {missing} beside the safetensors weights")),
        None => Ok(REQUIRED.into_iter().chain(OPTIONAL).filter(present).map(String::from).chain(weights).collect()),
    }
}

/// The file itself, or all of `STEM-00001-of-0000N.EXT` if it is the first of them and none is missing.
fn shards(path: &str, paths: &[String]) -> Option<Vec<String>> {
    let numbered = || {
        let (head, tail) = path.rsplit_once("-of-")?;
        let (stem, number) = head.rsplit_once('-')?;
        Some((stem, number.len(), number.parse::<u32>().ok()?, tail.split_once('.')?.0.parse::<u32>().ok()?, tail))
    };
    match numbered() {
        None => Some(vec![path.to_owned()]),
        Some((stem, width, 1, count @ 1.., tail)) => (1..=count)
            .map(|number| Some(format!("{stem}-{number:0width$}-of-{tail}")).filter(|shard| paths.contains(shard)))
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
        let paths: Vec<String> = listing.split(' ').map(String::from).collect();
        choose(&paths, quant).map(|choice| choice.files().join(" "))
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
