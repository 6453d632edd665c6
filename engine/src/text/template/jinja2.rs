//! Where MiniJinja differs from Jinja2 in ways that published templates meet.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, Value};

use super::values::is_scientific;

pub fn imitate(jinja: &mut Environment) {
    use ValueKind::{Bool, Iterable, Map, Number, Seq, String, Undefined};

    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_filter("indent", indent);
    jinja.add_test("iterable", |value: &Value| matches!(value.kind(), Undefined | String | Seq | Map | Iterable));
    jinja.add_test("sequence", |value: &Value| matches!(value.kind(), Undefined | String | Seq | Map | Iterable));
    jinja.add_test("number", |value: &Value| matches!(value.kind(), Number | Bool) || is_scientific(value));
    jinja.add_test("float", |value: &Value| minijinja::tests::is_float(value) || is_scientific(value));
}

/// Unlike MiniJinja's, it keeps a final line break.
fn indent(text: String, width: Option<u8>, first: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let margin = " ".repeat(width.or(options.get("width")?).unwrap_or(4).into());
    let first = first.or(options.get("first")?) == Some(true);
    let blank = options.get::<Option<bool>>("blank")? == Some(true);
    options.assert_all_used()?;
    let line = |(index, line): (usize, &str)| {
        let is_indented = if index == 0 { first } else { blank || !line.is_empty() };
        [if is_indented { &margin } else { "" }, line].concat()
    };
    Ok(Vec::from_iter(text.split('\n').enumerate().map(line)).join("\n"))
}

/// Jinja2 reads every line ending as LF. `{% generation %}` only marks text for training, so a block that always
/// renders stands in for it.
pub fn rewritten(source: &str) -> String {
    let rewrite = |part: &str| match part.split_once("%}").map(|(tag, _)| tag.trim_matches([' ', '-', '+'])) {
        Some("generation") => part.replacen("generation", "if true", 1),
        Some("endgeneration") => part.replacen("endgeneration", "endif", 1),
        _ => part.to_owned(),
    };
    source.replace("\r\n", "\n").replace('\r', "\n").split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
