//! The share of multiple-choice questions that an arm gets right, and whether that differs from the baseline's.

use serde::{Deserialize, Serialize};

use crate::stats::{Interval, mcnemar};

/// What an arm made of one question.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub right: usize,
    /// The likeliest choice, and the likeliest for each of its characters.
    pub picked: usize,
    pub picked_normalized: usize,
    pub log_likelihoods: Vec<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Accuracy {
    pub questions: usize,
    /// As lm-eval names them.
    pub acc: Score,
    pub acc_norm: Score,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Score {
    #[serde(flatten)]
    pub share: Interval,
    /// `None` for the baseline, and unless it has answered the same questions.
    pub paired: Option<Paired>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Paired {
    /// The questions that only the arm got right, and those that only the baseline did.
    pub gained: usize,
    pub lost: usize,
    pub difference: Interval,
    pub p_value: f64,
}

impl Accuracy {
    pub fn over(answers: &[Answer], baseline: Option<&[Answer]>) -> Option<Self> {
        let baseline = baseline.and_then(|all| all.get(..answers.len()));
        let score = |is_right: fn(&Answer) -> bool| {
            let change = |(own, other)| f64::from(i8::from(is_right(own)) - i8::from(is_right(other)));
            let paired = baseline.and_then(|baseline| {
                let changes = || answers.iter().zip(baseline).map(change);
                let [gained, lost] = [1.0, -1.0].map(|kind| changes().filter(|&change| change == kind).count());
                Some(Paired { gained, lost, difference: Interval::of_mean(changes())?, p_value: mcnemar(gained, lost) })
            });
            let right = answers.iter().filter(|answer| is_right(answer)).count();
            Score { share: Interval::of_share(right, answers.len()), paired }
        };
        (!answers.is_empty()).then(|| Self {
            questions: answers.len(),
            acc: score(|answer| answer.picked == answer.right),
            acc_norm: score(|answer| answer.picked_normalized == answer.right),
        })
    }
}
