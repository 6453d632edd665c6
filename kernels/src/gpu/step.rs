//! What kernels need to know of a batch. It is in memory, so that a replayed step needs no new arguments.

use bytemuck::{Pod, cast_slice};

use super::arguments::{Stretch, Token, after, words};
use super::driver::Address;
use super::pages::Pages;
use super::queue::Queue;
use crate::{Batch, Capacity, PAGE, PageKind, Result, Rope, Shape};

/// Uploads are padded to a multiple of this many words, so that their size seldom changes from step to step.
const PADDING: usize = 64;

#[derive(Default)]
pub struct Step {
    address: Address,
    room: usize,
    /// Its own allocation, once a batch has outgrown the place that it was given.
    pub allocation: Option<Address>,
    /// Lists of [`Token`]s: all, and those whose logits are wanted.
    pub tokens: Address,
    pub wanted: Address,
    /// For each of the model's RoPEs, a row for each token.
    pub cos_sin: Vec<Address>,
    /// The two lists of [`Batch::stretches`].
    pub stretches: [Address; 2],
    /// The addresses of each segment's full pages and then its window pages, one segment after another.
    pub pages: Address,
}

impl Step {
    /// The words that one sequence can need.
    pub fn usual_words(shape: &Shape, capacity: Capacity) -> usize {
        let angles: usize = shape.ropes().into_iter().map(Rope::width).sum();
        let tables = words::<Address>(2 * capacity.context.div_ceil(PAGE)) + words::<Stretch>(2);
        capacity.batch * (words::<Token>(2) + angles) + tables + PADDING
    }

    pub fn new(address: Address, room: usize) -> Step {
        Step { address, room, ..Step::default() }
    }

    pub fn upload(&mut self, queue: &mut Queue, batch: &Batch, ropes: &[Rope], pages: &Pages) -> Result<()> {
        let mut contents = Vec::new();
        let tokens = append(&mut contents, &list(batch, false));
        let wanted = append(&mut contents, &list(batch, true));
        let mut cos_sin = Vec::new();
        for rope in ropes {
            let mut rows = vec![0.0; batch.tokens() * rope.width()];
            batch
                .positions()
                .zip(rows.chunks_mut(rope.width()))
                .for_each(|(position, row)| rope.cos_sin(position, row));
            cos_sin.push(append(&mut contents, &rows));
        }
        let address = |kind, page| pages.address(kind, page).expect("the batch has been checked");
        let stretches = batch.stretches().map(|stretches| {
            let listed = stretches.into_iter().map(|stretch| Stretch {
                from: stretch.from.map_or(0, |page| address(PageKind::State, page)),
                to: address(PageKind::State, stretch.to),
                row: stretch.rows.start as u32,
                tokens: stretch.rows.len() as u32,
            });
            append(&mut contents, &Vec::from_iter(listed))
        });
        let mut table = Vec::new();
        for segment in &batch.segments {
            for kind in [PageKind::Full, PageKind::Window] {
                table.extend(segment.table(kind).0.iter().map(|&page| address(kind, page)));
            }
        }
        let table = append(&mut contents, &table);
        contents.resize(contents.len().next_multiple_of(PADDING), 0);

        if contents.len() > self.room {
            self.address = queue.driver.allocate(4 * 2 * contents.len())?;
            self.room = 2 * contents.len();
            self.allocation = Some(self.address);
        }
        self.tokens = after(self.address, tokens);
        self.wanted = after(self.address, wanted);
        self.cos_sin = cos_sin.into_iter().map(|start| after(self.address, start)).collect();
        self.stretches = stretches.map(|start| after(self.address, start));
        self.pages = after(self.address, table);
        queue.upload(&contents, self.address)
    }
}

/// Returns where `values` start. All are whole multiples of 8 bytes, so addresses stay aligned.
fn append<T: Pod>(contents: &mut Vec<u32>, values: &[T]) -> usize {
    let start = contents.len();
    contents.extend_from_slice(cast_slice(values));
    start
}

fn list(batch: &Batch, narrow: bool) -> Vec<Token> {
    let mut tokens = Vec::new();
    let mut first_page = 0;
    for (segment, rows) in batch.attending(narrow) {
        let positions = segment.positions().end - rows.len()..;
        // Both tables end at the same page of the sequence, so the second is indexed as if it were as long.
        let first_window_page = first_page + segment.window_pages.len() as u32;
        let token =
            |(row, position)| Token { row: row as u32, position: position as u32, first_page, first_window_page };
        tokens.extend(rows.zip(positions).map(token));
        first_page = first_window_page + segment.pages.len() as u32;
    }
    tokens
}
