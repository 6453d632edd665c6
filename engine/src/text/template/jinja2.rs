//! Where MiniJinja differs from Jinja2 in ways that published templates meet.

use minijinja::value::ValueKind;
use minijinja::{Environment, Value};

pub fn imitate(jinja: &mut Environment) {
    use ValueKind::{Bool, Iterable, Map, Number, Seq, String, Undefined};

    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_test("iterable", |value: &Value| matches!(value.kind(), Undefined | String | Seq | Map | Iterable));
    jinja.add_test("sequence", |value: &Value| matches!(value.kind(), Undefined | String | Seq | Map | Iterable));
    jinja.add_test("number", |value: &Value| matches!(value.kind(), Number | Bool));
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
