//! Text out of tokens that may each hold a part of a character.

/// Holds back the bytes of an unfinished character. Invalid bytes become U+FFFD.
#[derive(Default)]
pub struct TextStream {
    pending: Vec<u8>,
}

impl TextStream {
    /// The text that `bytes` completes.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend_from_slice(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let held = self.pending.split_off(self.pending.len() - if unfinished { tail.len() } else { 0 });
        std::mem::replace(self, Self { pending: held }).finish()
    }

    /// Whatever is still held back.
    pub fn finish(self) -> String {
        String::from_utf8_lossy(&self.pending).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cut_gives_the_text_of_the_whole() {
        let bytes = ["नमस्ते தமிழ் 🦀".as_bytes(), b"\xff a\xe0\xa4b \xf0\x9f"].concat();
        for size in 1..8 {
            let mut stream = TextStream::default();
            let text: String = bytes.chunks(size).map(|piece| stream.push(piece)).collect();
            assert_eq!(text, "नमस्ते தமிழ் 🦀\u{fffd} a\u{fffd}b ");
            assert_eq!(stream.finish(), "\u{fffd}");
        }
    }
}
