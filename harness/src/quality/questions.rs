//! Multiple-choice questions: from a JSON Lines file to tokens, cut where lm-eval cuts them.

use std::path::Path;

use particle_engine::{Error, Result, Tokenizer, read_text};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::accuracy::Answer;

const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_CHOICES: usize = 64;
/// The names that each field goes by. The first that a line has is the one that counts.
const CONTEXT: [&str; 4] = ["context", "query", "ctx", "question"];
const CHOICES: [&str; 2] = ["choices", "endings"];
const ANSWER: [&str; 3] = ["answer", "gold", "label"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    pub context: Vec<u32>,
    pub choices: Vec<Choice>,
    pub right: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Choice {
    pub tokens: Vec<u32>,
    pub characters: usize,
}

impl Question {
    /// The positions of its context with its longest choice.
    pub fn longest(&self) -> usize {
        self.context.len() + self.choices.iter().map(|choice| choice.tokens.len()).max().unwrap_or(0)
    }

    pub fn answer(&self, log_likelihoods: Vec<f64>) -> Answer {
        let first_best = |score: &dyn Fn(usize) -> f64| {
            (0..self.choices.len()).fold(0, |best, choice| if score(choice) > score(best) { choice } else { best })
        };
        Answer {
            right: self.right,
            picked: first_best(&|choice| log_likelihoods[choice]),
            picked_normalized: first_best(&|choice| log_likelihoods[choice] / self.choices[choice].characters as f64),
            log_likelihoods,
        }
    }
}

/// The first `most` questions. None may take more than `positions`.
pub fn read_questions(path: &Path, tokenizer: &Tokenizer, most: usize, positions: usize) -> Result<Vec<Question>> {
    let text = read_text(path, MAX_FILE_BYTES)?;
    let question = |(line, number): (&str, usize)| {
        let fault = |cause: String| Error::file(path, format!("line {number}: {cause}"));
        let question = Written::parse(line).map_err(fault)?.encode(tokenizer)?;
        match question.longest() {
            _ if question.context.is_empty() => Err(fault("`context` is empty".into())),
            _ if question.choices.iter().any(|choice| choice.tokens.is_empty()) => {
                Err(fault("one of its `choices` adds no token".into()))
            }
            length if length > positions => {
                Err(fault(format!("its {length} tokens exceed the context of {positions}")))
            }
            _ => Ok(question),
        }
    };
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    let questions: Vec<Question> = lines.take(most).map(question).collect::<Result<_>>()?;
    if questions.is_empty() { Err(Error::file(path, "it holds no questions")) } else { Ok(questions) }
}

/// A question as its line has it.
#[derive(Debug, PartialEq)]
struct Written {
    context: String,
    choices: Vec<String>,
    right: usize,
}

impl Written {
    fn parse(line: &str) -> std::result::Result<Written, String> {
        let object: serde_json::Map<String, Value> =
            serde_json::from_str(line).map_err(|cause| format!("it is not one whole JSON object: {cause}"))?;
        let field = |names: &[&'static str]| {
            let named =
                |&name: &&'static str| Some((name, object.iter().find(|it| it.0.eq_ignore_ascii_case(name))?.1));
            names.iter().find_map(named).ok_or_else(|| format!("`{}` is missing", names[0]))
        };
        let (name, context) = field(&CONTEXT)?;
        let context = context.as_str().ok_or_else(|| format!("`{name}` must be text"))?.into();
        let (name, choices) = field(&CHOICES)?;
        let choices = Vec::<String>::deserialize(choices)
            .ok()
            .filter(|choices| (2..=MAX_CHOICES).contains(&choices.len()) && !choices.iter().any(String::is_empty))
            .ok_or_else(|| format!("`{name}` must be a list of 2 to {MAX_CHOICES} texts, none of them empty"))?;
        let (name, answer) = field(&ANSWER)?;
        let right = match answer {
            Value::String(text) => choices.iter().position(|choice| choice == text).or(text.trim().parse().ok()),
            _ => answer.as_u64().map(|index| index as usize),
        };
        let last = choices.len() - 1;
        let expected = || format!("`{name}` must be an index from 0 to {last}, or the text of a choice");
        Ok(Written { right: right.filter(|&index| index <= last).ok_or_else(expected)?, context, choices })
    }

    /// A space joins context and choice. A choice's tokens are those of both together, past the context's number.
    fn encode(&self, tokenizer: &Tokenizer) -> Result<Question> {
        let context = tokenizer.encode_text(self.context.trim_end())?;
        let choice = |text: &String| {
            let whole = tokenizer.encode_text(&format!("{} {text}", self.context))?;
            Ok(Choice {
                tokens: whole.get(context.len()..).unwrap_or_default().into(),
                characters: text.chars().count(),
            })
        };
        Ok(Question { choices: self.choices.iter().map(choice).collect::<Result<_>>()?, context, right: self.right })
    }
}

#[cfg(test)]
mod tests {
    use super::Written;

    #[test]
    fn the_usual_spellings_read_alike_and_a_mistake_names_its_field() {
        let plain = Written::parse(r#"{"context": "a", "choices": ["b", "c"], "answer": 1}"#);
        assert_eq!(plain.as_ref().unwrap().right, 1);
        assert_eq!(plain, Written::parse(r#"{"ctx": "a", "endings": ["b", "c"], "label": "1", "id": 7}"#));
        assert_eq!(plain, Written::parse(r#"{"Question": "a", "choices": ["b", "c"], "gold": "c"}"#));
        for (line, cause) in [
            (r#"{"context": "a", "choices": ["b", "c"], "label": 2}"#, "`label` must be an index from 0 to 1"),
            (r#"{"context": "a", "choices": ["b", 3], "answer": 0}"#, "`choices` must be a list"),
            (r#"{"choices": ["b", "c"], "answer": 0}"#, "`context` is missing"),
            ("[", "not one whole JSON object"),
        ] {
            assert!(Written::parse(line).unwrap_err().contains(cause), "{line}");
        }
    }
}
