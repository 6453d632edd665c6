//! What requests need to know of the model that is served.

use particle_engine::parse::Dialect;
use particle_engine::{Runner, TextStream, Tokenizer};

pub struct Served {
    pub name: String,
    pub tokenizer: Tokenizer,
    pub dialect: Dialect,
    pub vocabulary: usize,
    pub context: usize,
    /// The tokens that end a reply.
    pub ends: Vec<u32>,
}

impl Served {
    pub fn new(runner: &Runner, tokenizer: Tokenizer, alias: Option<String>) -> Served {
        let model = runner.model();
        let vocabulary = model.config.shape.vocabulary;
        let dialect = Dialect::of(template(&tokenizer));
        Served {
            name: alias.unwrap_or_else(|| model.path().file_stem().unwrap_or_default().to_string_lossy().into()),
            ends: (0..vocabulary as u32).filter(|&id| tokenizer.is_end(id)).collect(),
            context: runner.plan().context,
            tokenizer,
            dialect,
            vocabulary,
        }
    }

    /// The source of the template that chats with tools go through.
    pub fn template(&self) -> &str {
        template(&self.tokenizer)
    }

    /// The text that was encoded as `tokens`: without the space that some tokenizers put first.
    pub fn prompt_text(&self, tokens: &[u32]) -> String {
        let text = self.text(tokens);
        text.strip_prefix(' ').filter(|_| self.tokenizer.adds_space()).unwrap_or(&text).into()
    }

    pub fn text(&self, tokens: &[u32]) -> String {
        let mut stream = TextStream::default();
        let text: String = tokens.iter().map(|&token| stream.push(self.tokenizer.bytes(token))).collect();
        text + &stream.finish()
    }
}

fn template(tokenizer: &Tokenizer) -> &str {
    let framing = tokenizer.framing();
    framing.tool_template.as_deref().or(framing.template.as_deref()).unwrap_or_default()
}
