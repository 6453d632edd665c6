//! Python's `json.dumps`, which transformers puts in the place of Jinja's `tojson`.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::values::is_scientific;

const MAX_DEPTH: usize = 128;

struct Style {
    indent: Option<u8>,
    between_items: String,
    after_key: String,
    sort_keys: bool,
}

pub fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let ascii_only = ensure_ascii.or(options.get("ensure_ascii")?).is_some_and(|flag| flag.is_true());
    let indent: Option<u8> = options.get("indent")?;
    let usual = || vec![if indent.is_some() { "," } else { ", " }.into(), ": ".into()];
    let separators = options.get::<Option<Vec<String>>>("separators")?.unwrap_or_else(usual);
    let [between_items, after_key] = separators.try_into().map_err(|_| invalid("`separators` is not a pair"))?;
    let sort_keys = options.get::<Option<bool>>("sort_keys")? == Some(true);
    options.assert_all_used()?;
    let text = Style { indent, between_items, after_key, sort_keys }.dump(value, 0)?;
    let escape = |unit: u16| if unit < 127 { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
    Ok(if ascii_only { text.encode_utf16().map(escape).collect() } else { text })
}

impl Style {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let (open, close) = match value.kind() {
            _ if depth > MAX_DEPTH => return Err(invalid(format!("a value is nested more than {MAX_DEPTH} deep"))),
            ValueKind::Map => ('{', '}'),
            ValueKind::Seq | ValueKind::Iterable => ('[', ']'),
            kind if kind == ValueKind::Number || is_scientific(value) => return Ok(value.to_string()),
            _ => return serde_json::to_string(value).map_err(invalid),
        };
        let is_map = open == '{';
        let mut items = Vec::from_iter(value.try_iter()?);
        if is_map && self.sort_keys {
            items.sort();
        }
        let entry = |item: &Value| {
            if !is_map {
                return self.dump(item, depth + 1);
            }
            let key = serde_json::Value::from(item.to_string());
            Ok(format!("{key}{}{}", self.after_key, self.dump(&value.get_item(item)?, depth + 1)?))
        };
        let entries = items.iter().map(entry).collect::<Result<Vec<_>, _>>()?;
        let line = |depth: usize| match self.indent {
            Some(width) if !entries.is_empty() => format!("\n{}", " ".repeat(usize::from(width) * depth)),
            _ => String::new(),
        };
        let between = self.between_items.clone() + &line(depth + 1);
        Ok(format!("{open}{}{}{}{close}", line(depth + 1), entries.join(&between), line(depth)))
    }
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("tojson: {}", message.to_string()))
}
