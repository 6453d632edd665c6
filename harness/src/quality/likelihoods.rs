//! The log-likelihood of each choice after its context, which is computed once for all of them.

use std::sync::Arc;

use particle_engine::{Model, Phase, Result, Runner, Segment, Sequence, Settings};
use particle_kernels::PAGE;

use super::questions::Question;
use crate::parity::distance::log_sum_exp;

/// The positions of questions that share their steps, so that a streamed expert is read once for all of them.
const POSITIONS: usize = 4096;

/// A choice that is being scored.
struct Branch<'a> {
    sequence: Sequence,
    /// The context's last token, then the choice's.
    tokens: Vec<u32>,
    total: &'a mut f64,
}

/// For each question, a figure for each choice.
pub fn likelihoods(model: Arc<Model>, settings: &Settings, questions: &[Question]) -> Result<Vec<Vec<f64>>> {
    let largest = questions.iter().map(positions).max().unwrap_or(0);
    let mut runner = Runner::new(model, &settings.clone().with_room_for(largest))?;
    let room = if settings.steers() { 0 } else { POSITIONS.min(runner.spare_positions()) };
    // A sequence's windows and recurrent state take memory too.
    let plan = runner.plan();
    let cost = |question: &Question| positions(question) + (1 + question.choices.len()) * plan.reserved_pages * PAGE;
    let together = room / questions.iter().map(cost).max().unwrap_or(1);

    let mut totals = Vec::from_iter(questions.iter().map(|question| vec![0.0; question.choices.len()]));
    for (questions, totals) in questions.chunks(together.max(1)).zip(totals.chunks_mut(together.max(1))) {
        let contexts = feed_contexts(&mut runner, questions)?;
        let mut branches = Vec::new();
        for ((question, context), totals) in questions.iter().zip(&contexts).zip(totals) {
            let last = &question.context[question.context.len() - 1..];
            branches.extend(question.choices.iter().zip(totals).map(|(choice, total)| Branch {
                sequence: context.fork(),
                tokens: [last, &choice.tokens].concat(),
                total,
            }));
        }
        if together > 0 {
            score(&mut runner, &mut branches, 0..usize::MAX)?;
            continue;
        }
        // A route policy acts on decode steps, and looks at what the step before left in the cache.
        for mut branch in branches {
            let step = if settings.steers() { 1 } else { branch.tokens.len() };
            for at in (0..branch.tokens.len() - 1).step_by(step) {
                score(&mut runner, std::slice::from_mut(&mut branch), at..at + step)?;
            }
        }
    }
    Ok(totals)
}

/// Each fork copies the page that it shares.
fn positions(question: &Question) -> usize {
    let choices = question.choices.iter().map(|choice| choice.tokens.len().next_multiple_of(PAGE) + PAGE);
    question.context.len().next_multiple_of(PAGE) + choices.sum::<usize>()
}

/// All but their last tokens.
fn feed_contexts(runner: &mut Runner, questions: &[Question]) -> Result<Vec<Sequence>> {
    let mut contexts = Vec::from_iter(questions.iter().map(|_| runner.sequence()));
    let mut segments = Vec::new();
    for (sequence, question) in contexts.iter_mut().zip(questions).filter(|(_, question)| question.context.len() > 1) {
        let plain = Segment::new(sequence, &question.context[..question.context.len() - 1]);
        segments.push(Segment { logits: 0, retractable: None, phase: Phase::Prefill, ..plain });
    }
    runner.step(&mut segments, |_| ())?;
    Ok(contexts)
}

/// Feeds each branch those of its tokens that lie in `places`, and adds up the likelihoods of the ones that follow.
fn score(runner: &mut Runner, branches: &mut [Branch], places: std::ops::Range<usize>) -> Result<()> {
    let mut segments = Vec::new();
    let mut followers = Vec::new();
    for Branch { sequence, tokens, total } in branches {
        let fed = &tokens[places.start..places.end.min(tokens.len() - 1)];
        let phase = if places.len() == 1 { Phase::Decode } else { Phase::Prefill };
        segments.push(Segment { logits: fed.len(), retractable: None, phase, ..Segment::new(sequence, fed) });
        followers.push((tokens[places.start + 1..].iter(), total));
    }
    runner.step(&mut segments, |output| {
        let (tokens, total) = &mut followers[output.segment];
        let next = *tokens.next().expect("every token that is fed has one after it");
        ***total += f64::from(output.logits[next as usize]) - log_sum_exp(output.logits);
    })
}
