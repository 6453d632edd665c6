//! Sequences that join, fork, rewind and leave at random, each compared with running alone.

use particle_engine::{Phase, Runner, Segment, Sequence};
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::common::bits;

#[derive(Clone, Copy, Debug)]
pub struct Crowd {
    pub seed: u64,
    pub steps: usize,
    /// The most sequences at once. The crowd starts with that many.
    pub size: usize,
    /// The tokens that the first sequence starts with. Half of the others start as its forks.
    pub stem: usize,
    pub longest_prompt: usize,
}

/// A token with its phase, on which a GPU's bits depend.
type Fed = (u32, Phase);

struct Member {
    sequence: Sequence,
    history: Vec<Fed>,
}

/// What a member is given in one step.
struct Turn {
    tokens: Vec<u32>,
    phase: Phase,
    logits: usize,
}

/// Logits, and all that their sequence had been fed.
struct Sighting {
    history: Vec<Fed>,
    logits: Vec<u32>,
}

impl Member {
    fn new(runner: &Runner) -> Member {
        Member { sequence: runner.sequence(), history: Vec::new() }
    }

    fn fork(&self) -> Member {
        Member { sequence: self.sequence.fork(), history: self.history.clone() }
    }

    fn rewind(&mut self, len: usize) {
        let reach = self.sequence.reach(len);
        assert!(reach <= len && self.sequence.rewind(len) == reach);
        self.history.truncate(reach);
    }
}

impl Crowd {
    pub fn assert_bits_of_running_alone(&self, shared: &mut Runner, alone: &mut Runner) {
        let mut sightings = self.run(shared);
        assert!(sightings.len() >= self.steps);
        // In this order each history shares the most with the one before, so little is fed twice.
        sightings
            .sort_by_cached_key(|it| Vec::from_iter(it.history.iter().map(|&(token, phase)| (token, phase as u8))));
        let mut member = Member::new(alone);
        for Sighting { history, logits } in sightings {
            let common = history.iter().zip(&member.history).take_while(|(a, b)| a == b).count();
            member.rewind(common.min(history.len() - 1));
            let mut expected = Vec::new();
            let are_one_prompt = |a: &Fed, b: &Fed| a.1 == Phase::Prefill && b.1 == Phase::Prefill;
            for fed in history[member.history.len()..].chunk_by(are_one_prompt) {
                let tokens = Vec::from_iter(fed.iter().map(|&(token, _)| token));
                let segment = Segment { phase: fed[0].1, ..Segment::new(&mut member.sequence, &tokens) };
                alone.step(&mut [segment], |output| expected = bits(output.logits)).unwrap();
            }
            assert!(logits == expected, "after {} tokens in {self:?}\n{:?}", history.len(), shared.kernels_used());
            member.history = history;
        }
    }

    fn run(&self, runner: &mut Runner) -> Vec<Sighting> {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(self.seed);
        let vocabulary = runner.model().config.shape.vocabulary as u32;
        let mut members = vec![Member::new(runner)];
        let tokens = Vec::from_iter((0..self.stem).map(|_| random.random_range(0..vocabulary)));
        let mut sightings = step(runner, &mut members, &[Some(Turn { tokens, phase: Phase::Prefill, logits: 1 })]);
        for index in 1..self.size {
            members.push(if index % 2 == 1 { members[0].fork() } else { Member::new(runner) });
        }
        for _ in 0..self.steps {
            let turns = Vec::from_iter(members.iter().map(|member| self.turn(&mut random, member, vocabulary)));
            sightings.extend(step(runner, &mut members, &turns));
            (0..3).for_each(|_| self.stir(&mut random, runner, &mut members));
        }
        sightings
    }

    /// Mostly a decode step, which may have guesses. Otherwise a prompt, or nothing.
    fn turn(&self, random: &mut Xoshiro256PlusPlus, member: &Member, vocabulary: u32) -> Option<Turn> {
        let (phase, count) = match random.random_range(0..8) {
            0 => return None,
            kind if kind == 1 || member.history.is_empty() => {
                (Phase::Prefill, random.random_range(1..=self.longest_prompt))
            }
            2 => (Phase::Decode, 3),
            _ => (Phase::Decode, 1),
        };
        let tokens = (0..count).map(|_| random.random_range(0..vocabulary)).collect();
        let logits = if phase == Phase::Decode { count } else { random.random_range(0..=count.min(2)) };
        Some(Turn { tokens, phase, logits })
    }

    fn stir(&self, random: &mut Xoshiro256PlusPlus, runner: &Runner, members: &mut Vec<Member>) {
        let index = random.random_range(0..members.len());
        let has_room = members.len() < self.size;
        match random.random_range(0..4) {
            0 if has_room => members.insert(index, Member::new(runner)),
            1 if has_room => members.push(members[index].fork()),
            2 if members.len() > 1 => drop(members.remove(index)),
            _ => {
                let len = members[index].history.len();
                members[index].rewind(random.random_range(len.saturating_sub(self.longest_prompt)..=len));
            }
        }
    }
}

fn step(runner: &mut Runner, members: &mut [Member], turns: &[Option<Turn>]) -> Vec<Sighting> {
    let mut segments = Vec::new();
    let mut histories = Vec::new();
    let mut due = Vec::new();
    for (Member { sequence, history }, turn) in members.iter_mut().zip(turns) {
        let Some(Turn { tokens, phase, logits }) = turn else { continue };
        history.extend(tokens.iter().map(|&token| (token, *phase)));
        due.push(history.len() - logits..history.len());
        histories.push(&*history);
        segments.push(Segment { phase: *phase, logits: *logits, ..Segment::new(sequence, tokens) });
    }
    let mut sightings = Vec::new();
    let stepped = runner.step(&mut segments, |output| {
        assert_eq!(due[output.segment].next(), Some(output.position));
        let history = histories[output.segment][..=output.position].to_vec();
        sightings.push(Sighting { history, logits: bits(output.logits) });
    });
    stepped.unwrap();
    assert!(due.iter().all(|positions| positions.is_empty()), "logits are missing: {due:?}");
    for Member { sequence, history } in members {
        assert!(sequence.tokens().iter().eq(history.iter().map(|(token, _)| token)));
    }
    sightings
}
