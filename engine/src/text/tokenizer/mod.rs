//! Text to token IDs and back, on the `tokenizers` crate, from the vocabulary in a model's GGUF.

mod encoder;
mod pipeline;
mod prefix;
mod stream;

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use crate::formats::vocabulary::table::{Framing, Prefix, Scheme, Vocabulary};
use crate::formats::vocabulary::{folder, metadata};
use encoder::Encoder;
pub use stream::TextStream;
use unicode_normalization::{UnicodeNormalization, is_nfc};

use super::template::Template;
use crate::formats::gguf::Gguf;
use crate::{Error, Result};

/// Tokens that end a reply whether or not the file says so, as many files name only one of theirs.
const ENDS: [&str; 7] =
    ["<eos>", "<|end_of_turn|>", "<end_of_turn>", "<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<|end_of_text|>"];

/// A model's tokenizer. Control tokens are recognised wherever a text spells them.
pub struct Tokenizer {
    encoder: Encoder,
    scheme: Scheme,
    framing: Framing,
    origin: PathBuf,
}

impl Tokenizer {
    /// The tokenizer that the GGUF itself describes.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        Self::new(metadata::read(&gguf.metadata)?, &gguf.metadata.path)
    }

    /// The tokenizer in the Hugging Face `folder`, or in `tokenizer/` beside the model, or else the GGUF's own.
    /// A folder must agree with the GGUF on every token.
    pub fn for_model(gguf: &Gguf, folder: Option<&Path>) -> Result<Self> {
        let beside = gguf.tokenizer_folder();
        let Some(folder) = folder.or(beside.is_dir().then_some(&beside)) else { return Self::from_gguf(gguf) };
        let own = metadata::read_tokens(&gguf.metadata)?;
        let mut given = folder::read(folder, own.tokens.len())?;
        if let Some(id) = (0..own.tokens.len()).find(|&id| !own.agrees(&given, id)) {
            let theirs = &given.tokens[id];
            let ours = &own.tokens[id];
            let cause =
                format!("this tokenizer is another model's: token {id} is {theirs:?}, but {ours:?} in the GGUF");
            return Err(Error::file(folder, cause));
        }
        given.framing = given.framing.or(own.framing);
        Self::new(given, folder)
    }

    fn new(vocabulary: Vocabulary, origin: &Path) -> Result<Self> {
        let scheme = vocabulary.scheme;
        let mut framing = vocabulary.framing.clone();
        let ends = (0..).zip(&vocabulary.tokens).filter(|(_, token)| ENDS.contains(&token.as_str()));
        framing.ends.extend(ends.map(|(id, _)| id));
        let encoder = Encoder::new(vocabulary).map_err(|cause| bad_vocabulary(origin, cause))?;
        Ok(Self { encoder, scheme, framing, origin: origin.into() })
    }

    /// The IDs of `text`, after the opening token if the model expects one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let opening = self.framing.bos.filter(|_| self.framing.add_bos);
        Ok(opening.into_iter().chain(self.encode_bare(text)?).collect())
    }

    /// The IDs of `text` alone, as for a rendered chat, which has its own opening.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        self.encoder.encode(&self.normalized(text)).map_err(|cause| bad_vocabulary(&self.origin, cause))
    }

    fn normalized<'a>(&self, text: &'a str) -> Cow<'a, str> {
        match self.scheme {
            Scheme::Bytes(splitting) if splitting.nfc && !is_nfc(text) => Cow::Owned(text.nfc().collect()),
            _ => Cow::Borrowed(text),
        }
    }

    /// The bytes that a token stands for, which may be part of a character: see [`TextStream`].
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.encoder.bytes(id as usize)
    }

    /// Whether the token ends a text or a turn.
    pub fn is_end(&self, id: u32) -> bool {
        self.framing.eos == Some(id) || self.framing.ends.contains(&id)
    }

    /// Whether encoding puts a space before the text, which a reply's first token then carries too.
    pub fn adds_space(&self) -> bool {
        matches!(self.scheme, Scheme::Pieces(Prefix::First | Prefix::Every))
    }

    /// The model's chat template, compiled.
    pub fn template(&self) -> Result<Template> {
        let missing = || Error::Invalid("the model has no chat template: pass --raw, or --tokenizer DIR".into());
        let spell = |id: Option<u32>| String::from_utf8_lossy(id.map_or(&[], |id| self.bytes(id)));
        let Framing { template, bos, eos, .. } = &self.framing;
        Template::new(template.as_deref().ok_or_else(missing)?, &spell(*bos), &spell(*eos))
    }
}

fn bad_vocabulary(origin: &Path, cause: tokenizers::Error) -> Error {
    Error::file(origin, format!("bad vocabulary: {cause}"))
}
