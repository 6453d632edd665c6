//! Which expert is in which cell of the pool's file. Pure bookkeeping.
//!
//! The number of cells is fixed, and a write needs one reserved first, so the payload is under its cap at all times.

use std::collections::{BTreeSet, HashMap};

use crate::experts::source::ExpertId;
use crate::formats::pack::chunks::Checksum;

/// Entries are evicted in this order, and within a class the least recently used first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// It has moved to RAM, so its cell is free for the taking. Until then, parking it again needs no write.
    Moved,
    Probation,
    /// Used again since it was written.
    Protected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub id: ExpertId,
    pub class: Class,
    /// When it was last used.
    pub stamp: u64,
    pub checksum: Checksum,
}

#[derive(Default)]
pub struct Cells {
    entries: Vec<Option<Entry>>,
    /// Reads in progress, which keep a cell from being reused.
    pins: Vec<usize>,
    /// The next to use is the last.
    free: Vec<usize>,
    /// Reserved cells are here too, so that no expert is written twice at once.
    by_id: HashMap<ExpertId, usize>,
    /// The stamp and cell of the entries of each class.
    order: [BTreeSet<(u64, usize)>; 3],
    clock: u64,
}

impl Cells {
    /// `stored` has an item for each cell, and may be damaged in any way.
    pub fn new(stored: Vec<Option<Entry>>) -> Cells {
        let count = stored.len();
        let mut cells = Cells { entries: vec![None; count], pins: vec![0; count], ..Cells::default() };
        let mut stored: Vec<_> = stored.into_iter().enumerate().filter_map(|(cell, it)| Some((cell, it?))).collect();
        stored.sort_by_key(|(_, entry)| entry.stamp);
        for (cell, entry) in stored {
            if *cells.by_id.entry(entry.id).or_insert(cell) == cell {
                cells.put(cell, entry);
            }
        }
        cells.free = (0..count).rev().filter(|&cell| cells.entries[cell].is_none()).collect();
        cells
    }

    pub fn entries(&self) -> &[Option<Entry>] {
        &self.entries
    }

    /// The latest stamp.
    pub fn now(&self) -> u64 {
        self.clock
    }

    fn take(&mut self, cell: usize) -> Option<Entry> {
        let entry = self.entries[cell].take()?;
        self.order[entry.class as usize].remove(&(entry.stamp, cell));
        Some(entry)
    }

    /// Makes `entry` the most recent of its class, and keeps the protected class within 80% of the cells.
    fn put(&mut self, cell: usize, entry: Entry) {
        self.clock += 1;
        self.entries[cell] = Some(Entry { stamp: self.clock, ..entry });
        self.order[entry.class as usize].insert((self.clock, cell));
        let protected = &self.order[Class::Protected as usize];
        if let Some(&(_, oldest)) = protected.first().filter(|_| protected.len() > self.entries.len() * 4 / 5) {
            self.reclass(oldest, |_| Class::Probation);
        }
    }

    fn reclass(&mut self, cell: usize, class: impl FnOnce(Class) -> Class) {
        if let Some(entry) = self.take(cell) {
            self.put(cell, Entry { class: class(entry.class), ..entry });
        }
    }

    /// Puts `id` last in line for eviction, short of protecting it. False if it has no cell.
    pub fn refresh(&mut self, id: ExpertId) -> bool {
        let cell = self.by_id.get(&id).copied();
        cell.inspect(|&cell| self.reclass(cell, |class| class.max(Class::Probation))).is_some()
    }

    /// Holds `id`'s cell for reading, until [`Cells::unpin`].
    pub fn pin(&mut self, id: ExpertId) -> Option<(usize, Checksum)> {
        let cell = *self.by_id.get(&id)?;
        let checksum = self.entries[cell]?.checksum;
        self.pins[cell] += 1;
        Some((cell, checksum))
    }

    /// The entry goes to `class`, or with `None` it is dropped as damaged.
    pub fn unpin(&mut self, cell: usize, class: Option<Class>) {
        self.pins[cell] -= 1;
        match class {
            Some(class) => self.reclass(cell, |_| class),
            None => self.evict(cell),
        }
        if self.pins[cell] == 0 && self.entries[cell].is_none() {
            self.free.push(cell);
        }
    }

    fn evict(&mut self, cell: usize) {
        if let Some(entry) = self.take(cell) {
            self.by_id.remove(&entry.id);
        }
    }

    /// A cell to write `id` to, and then to [`Cells::fill`]. `None` if it has one already, or all are in use.
    pub fn reserve(&mut self, id: ExpertId) -> Option<usize> {
        if self.refresh(id) {
            return None;
        }
        let evictable = || self.order.iter().flatten().map(|&(_, cell)| cell).find(|&cell| self.pins[cell] == 0);
        let cell = self.free.pop().or_else(evictable)?;
        self.evict(cell);
        self.by_id.insert(id, cell);
        Some(cell)
    }

    /// Ends a reservation with a new entry, on probation.
    pub fn fill(&mut self, cell: usize, id: ExpertId, checksum: Checksum) {
        self.put(cell, Entry { id, class: Class::Probation, stamp: 0, checksum });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn id(expert: usize) -> ExpertId {
        ExpertId { layer: 0, expert }
    }

    fn store(cells: &mut Cells, experts: impl IntoIterator<Item = usize>) {
        for expert in experts {
            let cell = cells.reserve(id(expert)).unwrap();
            cells.fill(cell, id(expert), [0; 32]);
        }
    }

    fn hit(cells: &mut Cells, expert: usize, class: Class) {
        let (cell, _) = cells.pin(id(expert)).unwrap();
        cells.unpin(cell, Some(class));
    }

    fn held(cells: &Cells) -> Vec<usize> {
        cells.entries.iter().flatten().map(|entry| entry.id.expert).collect::<BTreeSet<_>>().into_iter().collect()
    }

    #[test]
    fn a_scan_passes_through_the_fifth_that_is_not_protected() {
        let mut cells = Cells::new(vec![None; 10]);
        store(&mut cells, 0..10);
        (0..10).for_each(|expert| hit(&mut cells, expert, Class::Protected));
        store(&mut cells, 100..150);
        assert_eq!(held(&cells), [2, 3, 4, 5, 6, 7, 8, 9, 148, 149]);
        let mut reopened = Cells::new(cells.entries().to_vec());
        store(&mut reopened, [200]);
        assert_eq!(held(&reopened), [2, 3, 4, 5, 6, 7, 8, 9, 149, 200]);
    }

    #[test]
    fn an_expert_that_moved_to_ram_gives_up_its_cell_first() {
        let mut cells = Cells::new(vec![None; 3]);
        store(&mut cells, 0..3);
        hit(&mut cells, 2, Class::Moved);
        store(&mut cells, [3]);
        assert_eq!(held(&cells), [0, 1, 3]);
        cells.refresh(id(0));
        store(&mut cells, [4]);
        assert_eq!(held(&cells), [0, 3, 4]);
    }

    proptest! {
        /// Reads and writes begin and end in any order, against a model of the file.
        #[test]
        fn no_cell_is_written_while_in_use(count in 1..6usize, steps in prop::collection::vec((0..6u8, 0..8usize), 0..200)) {
            let (mut cells, mut file) = (Cells::new(vec![None; count]), vec![None; count]);
            let mut reading = Vec::new();
            let mut writing = Vec::new();
            for (step, expert) in steps {
                match step {
                    0 => if let Some(cell) = cells.reserve(id(expert)) {
                        prop_assert!(reading.iter().chain(&writing).all(|&(busy, _)| busy != cell));
                        file[cell] = None;
                        writing.push((cell, expert));
                    },
                    1 if !writing.is_empty() => {
                        let (cell, expert) = writing.swap_remove(expert % writing.len());
                        file[cell] = Some(expert);
                        cells.fill(cell, id(expert), [0; 32]);
                    }
                    2 => reading.extend(cells.pin(id(expert)).map(|(cell, _)| (cell, expert))),
                    3.. if !reading.is_empty() => {
                        let (cell, expert) = reading.swap_remove(expert % reading.len());
                        prop_assert_eq!(file[cell], Some(expert));
                        cells.unpin(cell, [None, Some(Class::Moved), Some(Class::Protected)][step as usize - 3]);
                    }
                    _ => {}
                }
                let lost = (0..count).filter(|&cell| cells.entries[cell].is_none() && cells.pins[cell] == 0).count();
                prop_assert_eq!(lost, cells.free.len() + writing.len());
                prop_assert!(cells.order[Class::Protected as usize].len() * 5 <= count * 4);
            }
        }
    }
}
