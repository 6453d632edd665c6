//! Assembles the `tokenizers` crate's parts for a vocabulary.

use std::collections::HashMap;

use tokenizers::SplitDelimiterBehavior::Isolated;
use tokenizers::models::bpe::{BPE, BpeConfig};
use tokenizers::normalizers::{Prepend, Replace};
use tokenizers::piece_normalizers::{Metaspace, PrependScheme, WhitespaceMatch};
use tokenizers::pipeline::{Model, Normalizer, NormalizerChain, PieceNormalizer, PostProcessor, PreTokenizer};
use tokenizers::pre_tokenizers::{Digits, Sequence, Split, SplitPattern};
use tokenizers::vocab::{AddedToken, AddedVocabulary};

use crate::formats::vocabulary::table::{Kind, Prefix, SPACE, Scheme, Vocabulary, from_alphabet};

/// For the tokens `ids`, which include every literal, and the `merges` among them.
pub fn build(
    vocabulary: &Vocabulary,
    ids: &[usize],
    merges: Vec<(String, String)>,
) -> tokenizers::Result<tokenizers::Tokenizer> {
    let tokens = &vocabulary.tokens;
    let kinds = &vocabulary.kinds;
    let scheme = vocabulary.scheme;
    let given = || ids.iter().map(|&id| (id, &tokens[id]));
    let mut config = BpeConfig::default();
    let mut normalizers = Vec::new();
    let mut piece_normalizer = None;
    let mut pre_tokenizer = PreTokenizer::None;
    match scheme {
        Scheme::Bytes(splitting) => {
            (config.byte_level, config.ignore_merges) = (true, splitting.whole_words);
            let words = Split::new(SplitPattern::Regex(splitting.pattern.into()), Isolated, false)?;
            pre_tokenizer = PreTokenizer::Split(words);
            if splitting.digits {
                let steps = vec![PreTokenizer::Digits(Digits::new(true)), pre_tokenizer];
                pre_tokenizer = PreTokenizer::Sequence(Sequence::new(steps));
            }
        }
        Scheme::Pieces(prefix) => {
            (config.byte_fallback, config.fuse_unk) = (true, true);
            config.unk_token = given().find(|&(id, _)| kinds[id] == Kind::Unknown).map(|(_, token)| token.clone());
            if prefix == Prefix::First {
                let metaspace = Metaspace::new('▁', PrependScheme::First, WhitespaceMatch::OnlySpace);
                piece_normalizer = Some(PieceNormalizer::Metaspace(metaspace));
            } else {
                normalizers.extend((prefix == Prefix::Every).then(|| Normalizer::Prepend(Prepend::new(SPACE.into()))));
                normalizers.push(Normalizer::Replace(Replace::new(" ", SPACE)?));
            }
        }
    }

    let is_run = |text: &str| text.trim_start_matches(SPACE).is_empty();
    let runs = merges.iter().filter(|(left, right)| is_run(left) && is_run(right));
    let merged_runs: Vec<usize> = runs.map(|(left, right)| left.len() + right.len()).collect();
    let mut added = Vec::new();
    let mut added_ids = HashMap::new();
    for (id, token) in given().filter(|&(id, _)| kinds[id].is_literal()) {
        // An added run of spaces that no merge builds has to be found in the text.
        let unbuilt = scheme == Scheme::Pieces(Prefix::None) && is_run(token) && !merged_runs.contains(&token.len());
        added.push(AddedToken::from(token, true).normalized(unbuilt));
        added_ids.entry(token.as_str()).or_insert(id as u32);
    }
    let mut literals = AddedVocabulary::new();
    let chain = NormalizerChain(&normalizers);
    literals.add_tokens(added, tokens.len(), |token| added_ids.get(token).copied(), Some(&chain))?;

    // In reverse, so that the first of two equal spellings wins. A literal outside the byte alphabet would
    // collide with the ordinary token for the same bytes.
    let is_piece = |(id, token): &(usize, &String)| {
        !(config.byte_level && kinds[*id].is_literal() && from_alphabet(token).is_none())
    };
    config.vocab = given().rev().filter(is_piece).map(|(id, token)| (token.clone(), id as u32)).collect();
    config.merges = merges;
    let model = Model::BPE(BPE::from_config(config)?);
    let frame = PostProcessor::default();
    Ok(tokenizers::Tokenizer::from_parts(
        literals,
        normalizers,
        piece_normalizer,
        pre_tokenizer,
        model,
        frame,
        None,
        Default::default(),
        None,
        None,
    ))
}
