//! Strings that end a reply, found in text that comes in pieces.

use std::sync::Arc;

/// Passes text on up to the first stop string, and holds back what may be the start of one.
#[derive(Clone, Default)]
pub struct StopStrings {
    stops: Arc<[String]>,
    held: String,
    is_hit: bool,
}

impl StopStrings {
    pub fn new(stops: &[String]) -> Self {
        Self { stops: stops.iter().filter(|stop| !stop.is_empty()).cloned().collect(), ..Self::default() }
    }

    /// The text that is now known to lie before every stop string.
    pub fn push(&mut self, text: &str) -> String {
        if self.is_hit {
            return String::new();
        }
        self.held += text;
        // The one that ends first, so that it does not matter how the text was cut.
        let found = self.stops.iter().filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((_, start)) = found.min() {
            self.is_hit = true;
            self.held.truncate(start);
            return self.finish();
        }
        let certain = self.stops.iter().map(|stop| before_partial(&self.held, stop).len()).min();
        self.held.drain(..certain.unwrap_or(self.held.len())).collect()
    }

    pub fn is_hit(&self) -> bool {
        self.is_hit
    }

    /// Whatever is still held back.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// `text` without its longest ending that could grow into `marker`.
pub(crate) fn before_partial<'a>(text: &'a str, marker: &str) -> &'a str {
    let mut starts = text.len().saturating_sub(marker.len())..text.len();
    let start = starts.find(|&start| text.get(start..).is_some_and(|ending| marker.starts_with(ending)));
    &text[..start.unwrap_or(text.len())]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cut_stops_at_the_same_place() {
        let text = Vec::from_iter("aéab aéaéb! and more".chars());
        for size in 1..text.len() {
            let mut stops = StopStrings::new(&["aéaéb! and".into(), "éb".into(), String::new()]);
            let passed: String = text.chunks(size).map(|piece| stops.push(&String::from_iter(piece))).collect();
            assert_eq!(passed + &stops.finish(), "aéab aéa");
            assert!(stops.is_hit());
        }
    }
}
