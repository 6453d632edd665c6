//! Text to token IDs and back, on the `tokenizers` crate, from the vocabulary in a model's GGUF.

mod conversation;
mod encoder;
mod literals;
mod pipeline;
mod prefix;
mod shield;
mod stream;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use encoder::Encoder;
use literals::Controls;
use shield::Shield;
pub use stream::TextStream;

use super::template::Template;
use crate::formats::gguf::Gguf;
use crate::formats::vocabulary::table::{Framing, Prefix, Scheme, Vocabulary};
use crate::formats::vocabulary::{folder, metadata, roles};
use crate::{Error, Result};

/// A model's tokenizer.
pub struct Tokenizer {
    encoder: Encoder,
    /// Built for the first conversation.
    shield: OnceLock<tokenizers::Result<Shield>>,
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

    fn new(mut vocabulary: Vocabulary, origin: &Path) -> Result<Self> {
        roles::assign(&mut vocabulary);
        let scheme = vocabulary.scheme;
        let framing = vocabulary.framing.clone();
        let encoder = Encoder::new(vocabulary).map_err(|cause| bad_vocabulary(origin, &cause))?;
        Ok(Self { encoder, shield: OnceLock::new(), scheme, framing, origin: origin.into() })
    }

    /// The IDs of a raw prompt, in which control tokens count. If the model expects an opening token, they begin with
    /// one, whether or not the text spells it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_bare(text).map(|ids| self.opened(ids))
    }

    /// Like [`Tokenizer::encode`], for a document: a control token that it spells stays text.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, Controls::None).map(|ids| self.opened(ids))
    }

    /// Like [`Tokenizer::encode`], but adds no opening token.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, Controls::All)
    }

    fn encode_with(&self, text: &str, controls: Controls) -> Result<Vec<u32>> {
        self.encoder.encode(text, controls).map_err(|cause| bad_vocabulary(&self.origin, &cause))
    }

    fn opened(&self, ids: Vec<u32>) -> Vec<u32> {
        let opening = self.framing.bos.filter(|bos| self.framing.add_bos && ids.first() != Some(bos));
        opening.into_iter().chain(ids).collect()
    }

    /// The bytes that a token stands for, which may be part of a character: see [`TextStream`].
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.encoder.bytes(id as usize)
    }

    /// Whether the token ends a text or a turn.
    pub fn is_end(&self, id: u32) -> bool {
        self.framing.ends.contains(&id)
    }

    /// Builds now the tables that many texts call for, so that no later text waits for them.
    pub fn warm_up(&self) -> Result<()> {
        self.encoder.expect_many();
        self.encode_bare("a").map(drop)
    }

    /// The opening and closing tokens, and the source of the chat template.
    pub fn framing(&self) -> &Framing {
        &self.framing
    }

    /// Whether encoding puts a space before the text, which a reply's first token then carries too.
    pub fn adds_space(&self) -> bool {
        matches!(self.scheme, Scheme::Pieces(prefix) if prefix != Prefix::None)
    }

    /// The model's chat template, compiled.
    pub fn template(&self) -> Result<Template> {
        let missing = || Error::Invalid("the model has no chat template: pass --raw, or --tokenizer DIR".into());
        let source = self.framing.template.as_deref().filter(|source| !source.trim().is_empty());
        self.compile(source.ok_or_else(missing)?)
    }

    fn compile(&self, source: &str) -> Result<Template> {
        let spell = |id: Option<u32>| String::from_utf8_lossy(id.map_or(&[], |id| self.bytes(id)));
        Template::new(source, &spell(self.framing.bos), &spell(self.framing.eos))
    }
}

fn bad_vocabulary(origin: &Path, cause: &tokenizers::Error) -> Error {
    Error::file(origin, format!("bad vocabulary: {cause}"))
}
