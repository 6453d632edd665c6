//! One token's streamed experts, listed before the host knows which they are. See [`super::relay`].

use std::sync::mpsc;
use std::time::Duration;

use super::arguments::{AskArguments, ListenArguments, Tile, TileKind, after};
use super::buffers::route_words;
use super::driver::Address;
use super::inputs::input_macros;
use super::kernel::{Kernel, Program};
use super::product::Tiles;
use super::relay::{ABANDONED, ANSWER, QUESTION, Relay};
use super::state::{Fetched, Form, Fused, Gpu, Table, Unanswered};
use crate::grouping::{Job, Part};
use crate::{Buffer, Bus, Error, Ffn, LAYERS_AHEAD, Pick, Result};

/// For the trial of a relay.
const PATIENCE: Duration = Duration::from_millis(500);

impl Gpu {
    /// Keeps a relay only if a launch returns, and an upload arrives, while a kernel waits. A profiler may allow neither.
    /// `slot` is the host address of an empty one.
    pub(super) fn open_relay(&mut self, bus: &dyn Bus, slot: *const u8) -> Result<()> {
        let mut relay = Relay::new(&mut *self.queue.driver, 4 * route_words(&self.shape, 1))?;
        self.listen(relay.pages.address, relay.list().into(), 1)?;
        self.queue.compile()?;
        let (arrived, arrival) = mpsc::channel();
        let abandoned_when_dropped = relay.abandoner();
        let (outcome, is_prompt) = std::thread::scope(|scope| {
            let watch = scope.spawn(move || {
                let _relay = abandoned_when_dropped;
                arrival.recv_timeout(PATIENCE).is_ok()
            });
            let started =
                self.queue.submit().and_then(|()| bus.start(&relay.pages.memory, QUESTION..QUESTION + 16, slot));
            let outcome = started.and_then(|()| std::iter::repeat_with(|| bus.finished()).flatten().next().transpose());
            let _ = arrived.send(());
            (outcome, watch.join().is_ok_and(|is_prompt| is_prompt))
        });
        self.queue.wait().and(outcome)?;
        relay.reset();
        self.queue.relay = is_prompt.then_some(relay);
        Ok(())
    }

    /// Lists the kernel that picks for the last router, and for one that has been started early, and tells the host.
    fn ask(&mut self, relay: Address, number: u64) -> Result<()> {
        let question = relay + QUESTION as Address;
        let normed = self.input(Buffer::Normed);
        let (own, early) = self.routers(question);
        let arguments = AskArguments {
            source: normed.address,
            norm: normed.norm,
            input: after(question, self.places().input),
            picks: self.buffers.routes,
            asked: relay,
            number,
            routers: [own, early.unwrap_or_default()],
        };
        let kernel = Kernel::new(Program::Ask, 512)
            .with(&input_macros(Form::F32, self.shape.hidden, false, normed.norm != 0))
            .with(&[("HELPED", self.help.is_some().into())]);
        self.queue.launch(kernel, [1; 3], arguments)
    }

    /// Lists the wait for an answer of so many `tiles`.
    fn listen(&mut self, relay: Address, number: u64, tiles: usize) -> Result<()> {
        let words = tiles * size_of::<Tile>() / 8;
        let answer = relay + ANSWER as Address;
        let arguments = ListenArguments { answer, tiles: self.buffers.tables, words: words as u64, number };
        let kernel = Kernel::new(Program::Listen, words.next_multiple_of(32)).with(&[("ABANDONED", ABANDONED.into())]);
        self.queue.launch(kernel, [1; 3], arguments)
    }

    /// Lists the question, the wait for its answer, and the gate and up matrices. Returns false if it cannot.
    pub(super) fn list_answered(&mut self, experts: &[Ffn], shared: Option<&Ffn>) -> Result<bool> {
        let (Some(table), Some(relay)) = (self.streamed_table(experts, shared)?, &mut self.queue.relay) else {
            return Ok(false);
        };
        if !self.queue.rehearsing && !relay.may_ask() {
            return Ok(false);
        }
        let address = relay.pages.address;
        let number = if self.queue.rehearsing { 0 } else { relay.list().into() };
        self.forecast(&table, shared)?;
        self.ask(address, number)?;
        // A submission ends with a question, and comes when the GPU is on its way to the last one that it has.
        let is_due = self.unanswered.len() >= LAYERS_AHEAD && self.is_oldest_unsubmitted();
        if self.unanswered.is_empty() || is_due {
            self.queue.submit()?;
        }

        let unlike = shared.filter(|_| !table.has_shared);
        self.run_shared(unlike, Part::GateUp)?;
        self.run_shared(unlike, Part::Down)?;
        self.listen(address, number, 2 * table.branches)?;
        let listen = self.queue.count;
        self.gate_up(&table, Tiles::Answered { tiles: self.buffers.tables, count: table.branches })?;
        self.unanswered.extend((!self.queue.rehearsing).then(|| Unanswered { table: table.clone(), listen }));
        self.fused = Some(Fused { table, kind: TileKind::Answered, downs: Vec::new() });
        Ok(true)
    }

    /// If so, no kernel is waiting for the host, and the driver may take its time over a submission.
    fn is_oldest_unsubmitted(&mut self) -> bool {
        self.unanswered.front().is_some_and(|oldest| self.queue.listed(oldest.listen).is_some())
    }

    /// Waits for the next question, and returns its early picks.
    pub(super) fn hear_question(&mut self) -> Result<Vec<Pick>> {
        if self.is_oldest_unsubmitted() {
            self.queue.submit()?;
        }
        self.queue.hear(self.routes_len(Fetched::Scores), &mut self.values)?;
        self.answer = self.unanswered.front().map(|oldest| vec![Tile::default(); 2 * oldest.table.branches]);
        Ok(self.read_routes().unwrap_or_default())
    }

    /// An answer has a tile for each branch's gate and up matrices, then one for each down matrix.
    pub(super) fn add_to_answer(&self, answer: &mut [Tile], table: &Table, jobs: &[Job]) -> Result<()> {
        for job in jobs {
            for [gate_up, down] in self.tiles_of(table, job)? {
                answer[gate_up.first as usize] = gate_up;
                answer[table.branches + down.first as usize] = down;
            }
        }
        Ok(())
    }

    /// A branch that the CPU has gets an empty tile. Its `first` counts the mailbox's rows from 1, and `up` is the order's number.
    pub(super) fn send_answer(&mut self) -> Result<()> {
        let (Some(mut answer), Some(relay)) = (self.answer.take(), &mut self.queue.relay) else {
            return Err(Error("the GPU has asked nothing".into()));
        };
        if let Some(help) = &mut self.help {
            for (branch, first) in help.awaited.drain(..).zip(1..) {
                answer[branch as usize] = Tile { up: help.mailbox.number.into(), first, ..Tile::default() };
            }
        }
        if answer[..answer.len() / 2].iter().any(|tile| tile.weights == 0 && tile.first == 0) {
            return Err(Error("an expert that was picked has not run".into()));
        }
        relay.answer(&answer);
        self.unanswered.pop_front();
        Ok(())
    }
}
