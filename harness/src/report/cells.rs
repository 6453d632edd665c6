//! The cells of a CSV file.

use crate::json::rounded;

pub fn csv(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut writer = csv::Writer::from_writer(Vec::new());
    rows.into_iter().try_for_each(|row| writer.write_record(row)).expect("the rows are of one length");
    String::from_utf8(writer.into_inner().expect("memory takes every write")).expect("the cells are text")
}

/// With as many digits as result.json gives.
pub fn figure(value: f64) -> String {
    optional(value.is_finite().then(|| rounded(&value)))
}

pub fn optional(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// A user's text, kept from being run as a spreadsheet formula.
pub fn text(text: &str) -> String {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{text}") } else { text.into() }
}
