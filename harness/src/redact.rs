//! Keeps a machine's folders out of results.

/// Results get published, and should not tell where a machine keeps its files.
/// So each absolute path in `text` is cut down to its file name.
pub fn portable(text: &str) -> String {
    fn cut(word: &str) -> &str {
        let name = word.strip_prefix('/').and_then(|path| path.trim_end_matches('/').rsplit_once('/'));
        name.map_or(word, |(_, name)| name)
    }
    // The spaces in a path that stands alone are its own.
    if text.starts_with('/') && !text.contains(": ") {
        return cut(text).into();
    }
    text.split_inclusive([' ', '\n', '=', '"', '\'', '`', '(', '[', ',']).map(cut).collect()
}
