//! Assembles the parts of the `tokenizers` crate that cut plain text into words and merge them.

use tokenizers::SplitDelimiterBehavior::Isolated;
use tokenizers::models::bpe::{BPE, BpeConfig};
use tokenizers::pipeline::{Model, PostProcessor, PreTokenizer};
use tokenizers::pre_tokenizers::{Digits, Sequence, Split, SplitPattern};
use tokenizers::vocab::AddedVocabulary;

use crate::formats::vocabulary::splitting::{DIGIT, NATIVE};
use crate::formats::vocabulary::table::{Kind, Scheme, Vocabulary, from_alphabet};

/// For the tokens `ids`, and the `merges` among them.
pub fn build(
    vocabulary: &Vocabulary,
    ids: &[usize],
    merges: Vec<(String, String)>,
) -> tokenizers::Result<tokenizers::Tokenizer> {
    let Vocabulary { tokens, kinds, .. } = vocabulary;
    let mut config = BpeConfig::default();
    let mut pre_tokenizer = PreTokenizer::None;
    match vocabulary.scheme {
        Scheme::Bytes(splitting) => {
            config.byte_level = true;
            config.ignore_merges = splitting.whole_words;
            let steps = splitting.patterns.iter().map(|pattern| step(pattern)).collect::<tokenizers::Result<_>>()?;
            pre_tokenizer = PreTokenizer::Sequence(Sequence::new(steps));
        }
        Scheme::Pieces(_) => {
            config.byte_fallback = true;
            config.fuse_unk = true;
            config.unk_token = ids.iter().find(|&&id| kinds[id] == Kind::Unknown).map(|&id| tokens[id].clone());
        }
    }
    // In reverse, so that the first of two equal spellings wins. A literal outside the byte alphabet would
    // collide with the ordinary token for the same bytes.
    let is_piece =
        |&&id: &&usize| !(config.byte_level && kinds[id].is_literal() && from_alphabet(&tokens[id]).is_none());
    config.vocab = ids.iter().rev().filter(is_piece).map(|&id| (tokens[id].clone(), id as u32)).collect();
    config.merges = merges;
    Ok(tokenizers::Tokenizer::from_parts(
        AddedVocabulary::new(),
        Vec::new(),
        None,
        pre_tokenizer,
        Model::BPE(BPE::from_config(config)?),
        PostProcessor::default(),
        None,
        Default::default(),
        None,
        None,
    ))
}

fn step(pattern: &str) -> tokenizers::Result<PreTokenizer> {
    let regex = SplitPattern::Regex(pattern.into());
    Ok(match pattern {
        DIGIT => PreTokenizer::Digits(Digits::new(true)),
        _ if NATIVE.contains(&pattern) => PreTokenizer::Split(Split::native(regex, Isolated, false)?),
        _ => PreTokenizer::Split(Split::new(regex, Isolated, false)?),
    })
}
