//! Why a request gets no answer, in the form of OpenAI's errors.

use hyper::StatusCode;
use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

pub type Outcome<T> = Result<T, Failure>;

impl Failure {
    pub fn new(status: StatusCode, message: impl ToString) -> Failure {
        Failure { status, message: message.to_string(), param: None, code: None }
    }

    /// A field of the request is wrong.
    pub fn field(name: &str, cause: impl ToString) -> Failure {
        // Both may quote the request, at any length.
        let [name, cause] = [name, &cause.to_string()].map(|text| String::from_iter(text.chars().take(400)));
        Failure { param: Some(name.clone()), ..Failure::new(StatusCode::BAD_REQUEST, format!("`{name}`: {cause}")) }
    }

    pub fn internal(cause: impl ToString) -> Failure {
        Failure::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }

    pub fn with_code(self, code: &'static str) -> Failure {
        Failure { code: Some(code), ..self }
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

/// Refuses the field `name` unless `is_fine`.
pub fn require(is_fine: bool, name: &str, cause: impl ToString) -> Outcome<()> {
    if is_fine { Ok(()) } else { Err(Failure::field(name, cause)) }
}
