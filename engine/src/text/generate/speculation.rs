//! Prompt lookup: text that has begun to repeat is guessed to go on as it did before, and one pass over the
//! guesses checks them all.

/// A repeat shorter than this is mostly chance.
const MIN_MATCH: usize = 4;
const MAX_MATCH: usize = 32;
const FIRST_GUESSES: usize = 3;
const MAX_GUESSES: usize = 15;

/// The share of plain decoding's time that may be lost to guesses.
const ALLOWANCE: f64 = 0.01;
/// How many steps of past gains may be lost again. Without a cap, a long win would fund a long losing run.
const MAX_CREDIT: f64 = 4.0;

/// Decides when to guess, from a running account of what guessing has gained. A pass over several tokens reads
/// more experts than a step does, so whether it pays depends on the text, the model and the disk.
pub struct Speculator {
    /// A moving average of a plain step, or zero before the first.
    step_s: f64,
    /// In plain steps.
    credit: f64,
    guesses: usize,
}

impl Default for Speculator {
    fn default() -> Self {
        Self { step_s: 0.0, credit: 0.0, guesses: FIRST_GUESSES }
    }
}

impl Speculator {
    /// The tokens likely to follow `text`: none if it does not end in a repeat, or while guessing is in debt.
    pub fn guess<'a>(&self, text: &'a [u32]) -> &'a [u32] {
        if self.step_s == 0.0 || self.credit < 0.0 {
            return &[];
        }
        let matched = |end: usize| {
            text[..end].iter().rev().zip(text.iter().rev()).take(MAX_MATCH).take_while(|(a, b)| a == b).count()
        };
        match (MIN_MATCH..text.len()).map(|end| (matched(end), end)).max() {
            Some((MIN_MATCH.., end)) => &text[end..text.len().min(end + self.guesses)],
            _ => &[],
        }
    }

    /// Accounts for a pass that took `seconds` and found the first `right` of its `guessed` tokens right.
    pub fn record(&mut self, guessed: usize, right: usize, seconds: f64) {
        if guessed == 0 {
            self.step_s = if self.step_s == 0.0 { seconds } else { 0.75 * self.step_s + 0.25 * seconds };
            self.credit += ALLOWANCE;
        } else {
            self.credit += (1 + right) as f64 - seconds / self.step_s;
            self.guesses = if right == guessed { MAX_GUESSES.min(2 * self.guesses + 1) } else { FIRST_GUESSES };
        }
        self.credit = self.credit.min(MAX_CREDIT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: [u32; 18] = [0, 1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 4, 9, 0, 1, 2, 3, 4];

    #[test]
    fn the_longest_repeat_is_continued() {
        let mut speculator = Speculator::default();
        speculator.record(0, 0, 1.0);
        assert_eq!(speculator.guess(&TEXT), [5, 6, 7]);
        assert!(speculator.guess(&TEXT[..11]).is_empty());
    }

    /// The time that 2,000 tokens take, where a plain step takes 1.
    fn simulate(all_right: bool, cost_of_a_guess: f64) -> f64 {
        let mut speculator = Speculator::default();
        let mut tokens = 0;
        let mut time = 0.0;
        while tokens < 2000 {
            let guessed = speculator.guess(&TEXT).len();
            let right = if all_right { guessed } else { 0 };
            let seconds = 1.0 + cost_of_a_guess * guessed as f64;
            speculator.record(guessed, right, seconds);
            (tokens, time) = (tokens + 1 + right, time + seconds);
        }
        time
    }

    #[test]
    fn guessing_goes_on_while_it_wins_and_stops_when_it_loses() {
        assert!(simulate(true, 0.3) < 800.0);
        assert!(simulate(false, 0.3) < 2025.0);
        assert!(simulate(true, 1.5) < 2035.0);
    }
}
