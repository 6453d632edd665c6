//! OpenAI's API: from a request's JSON to jobs, and from their events to a reply's JSON. It knows no socket.

mod chat;

mod completion;
mod context;
mod fields;
mod generating;
mod logprobs;
mod messages;
mod reply;
mod tokens;
mod tools;

pub use chat::chat;
pub use completion::completion;
pub use context::Context;
pub use fields::Fields;
pub use generating::Request;
pub use reply::Replier;
pub use tokens::{detokenize, tokenize, tokenizer_info};
pub use tools::may_need_grammar;
