//! JSON that is fit to commit: short, and without a machine's folders.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::redact::portable;
use crate::to_json;

/// A value up to this long stays on one line, whatever it holds.
const LINE: usize = 200;

/// Indented, but with each small or flat object on one line.
pub fn layout(value: &Value) -> String {
    fn holds_objects(value: &Value) -> bool {
        children(value).iter().any(|(_, child)| child.is_object() || holds_objects(child))
    }
    fn children(value: &Value) -> Vec<(String, &Value)> {
        let fields = value.as_object().into_iter().flatten().map(|(key, field)| (format!("{}: ", to_json(key)), field));
        fields.chain(value.as_array().into_iter().flatten().map(|item| (String::new(), item))).collect()
    }
    let line = value.to_string();
    if line.len() <= LINE || !holds_objects(value) {
        return line;
    }
    let lines = Vec::from_iter(children(value).iter().map(|(key, child)| format!("{key}{}", layout(child))));
    format!("{}\n  {}\n{}", &line[..1], lines.join(",\n").replace('\n', "\n  "), &line[line.len() - 1..])
}

/// A copy in which each absolute path is cut down to its file name.
pub fn without_folders<T: Serialize + DeserializeOwned>(item: &T) -> T {
    with_leaves(item, &|leaf| {
        if let Value::String(text) = leaf {
            *text = portable(text);
        }
    })
}

/// A copy whose fractions have six significant digits, which is more than any measurement here supports.
pub fn rounded<T: Serialize + DeserializeOwned>(item: &T) -> T {
    with_leaves(item, &|leaf| {
        if let Some(number) = leaf.as_f64().filter(|number| number.fract() != 0.0) {
            *leaf = format!("{number:.5e}").parse().unwrap_or(number).into();
        }
    })
}

fn with_leaves<T: Serialize + DeserializeOwned>(item: &T, change: &dyn Fn(&mut Value)) -> T {
    fn walk(value: &mut Value, change: &dyn Fn(&mut Value)) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| walk(item, change)),
            Value::Object(fields) => fields.values_mut().for_each(|field| walk(field, change)),
            leaf => change(leaf),
        }
    }
    let mut value = to_json(item);
    walk(&mut value, change);
    serde_json::from_value(value).expect("no leaf changed its type, and every recorded figure is finite")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_layout_reads_back() {
        let value = json!({"a\"\n": [{"text": "x\n".repeat(LINE)}, {}], "b": [[1], []]});
        assert_eq!(serde_json::from_str::<Value>(&layout(&value)).unwrap(), value);
        assert_eq!(layout(&value).lines().count(), 7);
    }

    #[test]
    fn folders_and_idle_digits_are_dropped() {
        let paths = json!(["/home/a b/m.gguf", "cannot read /home/a/m.gguf: gone", "--x=/a/b,/c/d [/e/f]", "GB/s"]);
        assert_eq!(without_folders(&paths), json!(["m.gguf", "cannot read m.gguf: gone", "--x=b,d [f]", "GB/s"]));
        assert_eq!(rounded(&json!([0.0123456789, 123456789, 123456789.0])), json!([0.0123457, 123456789, 123456789.0]));
    }
}
