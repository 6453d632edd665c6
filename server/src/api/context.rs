//! What reading a request takes, beside the request.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::grammar::Grammars;
use crate::options::Defaults;
use crate::served::Served;

pub struct Context {
    pub served: Arc<Served>,
    pub defaults: Defaults,
    pub grammars: Grammars,
    /// In seconds since 1970.
    pub started: u64,
}

impl Context {
    /// The entry of `/v1/models`.
    pub fn model(&self) -> Value {
        let Served { name, context, .. } = &*self.served;
        json!({"id": name, "object": "model", "created": self.started, "owned_by": "particle", "max_model_len": context})
    }
}
