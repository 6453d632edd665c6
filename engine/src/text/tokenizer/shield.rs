//! Keeps a user's text from becoming control tokens on its way through a template.
//!
//! A mark goes into each spelling of a control token, and beside each fragment that other text could complete. The
//! template carries the marks along, and the encoder drops them once it has found the template's own control tokens.

use aho_corasick::AhoCorasick;
use foldhash::HashSet;
use serde_json::Value;

/// Rare ideographs: no filter changes, trims or hides one.
const MARKS: std::ops::RangeInclusive<char> = '\u{20000}'..='\u{2a6d6}';

pub struct Shield {
    /// Whatever their case, which a template may change.
    spellings: AhoCorasick,
    /// The parts of control tokens that are more than a word, which a template may test for.
    starts: HashSet<String>,
    endings: HashSet<String>,
    /// All control tokens, a line each.
    lines: String,
    longest: usize,
}

impl Shield {
    pub fn new<'a>(controls: impl Iterator<Item = &'a str>) -> tokenizers::Result<Self> {
        let controls = Vec::from_iter(controls.filter(|token| !token.is_empty()));
        let halves =
            || controls.iter().flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
        Ok(Self {
            spellings: AhoCorasick::builder().ascii_case_insensitive(true).build(&controls)?,
            starts: halves().map(|half| half.0).filter(|part| !is_word(part)).map(String::from).collect(),
            endings: halves().map(|half| half.1).filter(|part| !is_word(part)).map(String::from).collect(),
            lines: controls.join("\n"),
            longest: controls.iter().map(|token| token.len()).max().unwrap_or(0),
        })
    }

    /// Marks every string in `value`, keys included.
    pub fn value(&self, value: &Value, mark: char) -> Value {
        match value {
            Value::String(text) => self.text(text, mark).into(),
            Value::Array(items) => items.iter().map(|item| self.value(item, mark)).collect(),
            Value::Object(map) => {
                map.iter().map(|(key, item)| (self.text(key, mark), self.value(item, mark))).collect()
            }
            other => other.clone(),
        }
    }

    /// Marks all of `text` but the `tags`.
    pub fn text_between(&self, text: &str, tags: &[&str], mark: char) -> String {
        let Some((tag, others)) = tags.split_first() else { return self.text(text, mark) };
        Vec::from_iter(text.split(tag).map(|part| self.text_between(part, others, mark))).join(tag)
    }

    fn text(&self, text: &str, mark: char) -> String {
        // Templates trim, so the edges that matter are inside the white space.
        let core = text.trim();
        let start = text.len() - text.trim_start().len();
        let is_middle = core.len() < self.longest && !is_word(core) && self.lines.contains(core);
        let lengths = || 1..self.longest.min(core.len() + 1);
        let ends_one = lengths().filter_map(|len| core.get(..len)).any(|head| self.endings.contains(head));
        let starts_one =
            lengths().filter_map(|len| core.get(core.len() - len..)).any(|tail| self.starts.contains(tail));

        let inside = self.spellings.find_overlapping_iter(text).map(|found| text.ceil_char_boundary(found.start() + 1));
        let mut places = Vec::from_iter(inside);
        places.extend((is_middle || ends_one).then_some(start));
        places.extend((is_middle || starts_one).then_some(start + core.len()));
        places.sort_unstable();
        places.dedup();
        let mut marked = String::with_capacity(text.len());
        let mut done = 0;
        for place in places {
            marked.push_str(&text[done..place]);
            marked.push(mark);
            done = place;
        }
        marked + &text[done..]
    }
}

fn is_word(text: &str) -> bool {
    text.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
}

/// A mark that none of `texts` holds, as itself or as [`escaped`].
pub fn unused_mark(texts: &[&str]) -> Option<char> {
    let plain: HashSet<char> = texts.iter().flat_map(|text| text.chars()).filter(|it| MARKS.contains(it)).collect();
    let escapes = texts.iter().flat_map(|text| text.match_indices(r"\ud8").filter_map(|(at, _)| text.get(at..at + 12)));
    let escapes: HashSet<&str> = escapes.collect();
    MARKS.into_iter().find(|&mark| !plain.contains(&mark) && !escapes.contains(escaped(mark).as_str()))
}

/// As JSON spells `mark` in ASCII.
pub fn escaped(mark: char) -> String {
    mark.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}
