//! The CPU's pages. A KV page holds all layers of one kind for some positions. A page takes memory only while it is open.

use std::ops::Range;

use super::cache::{KvCache, LayerLayout};
use crate::os::Floats;
use crate::{Batch, Error, IndexerShape, KvType, MixerShape, PAGE, PageKind, Pool, Result, Segment, Shape};

pub struct Pages {
    /// `None` for a layer without attention.
    layers: Vec<Option<LayerLayout>>,
    /// Both by [`PageKind`].
    bytes: [usize; 3],
    pages: [Vec<Option<Floats>>; 3],
}

/// Rows of a batch that go into one page, from place `first` on.
struct Write {
    page: usize,
    first: usize,
    rows: Range<usize>,
}

impl Pages {
    pub fn new(kv_type: KvType, shape: &Shape) -> Pages {
        let mut bytes = [0, 0, shape.state_len() * size_of::<f32>()];
        let layout = |mixer: &MixerShape| {
            let shape = mixer.attention()?;
            let end = &mut bytes[shape.page_kind() as usize];
            let layout = LayerLayout::new(kv_type, shape, *end);
            *end = layout.end() + shape.indexer.as_ref().map_or(0, IndexerShape::page_bytes);
            Some(layout)
        };
        Pages { layers: shape.mixers.iter().map(layout).collect(), bytes, pages: Default::default() }
    }

    /// The size of a page, by [`PageKind`].
    pub fn bytes(&self) -> [usize; 3] {
        self.bytes
    }

    pub fn open(&mut self, kind: PageKind, page: usize, copy_of: Option<usize>) -> Result<()> {
        let len = self.bytes[kind as usize] / size_of::<f32>();
        let mut memory = if kind == PageKind::State { Floats::huge(len)? } else { Floats::new(len)? };
        let pages = &mut self.pages[kind as usize];
        if let Some(original) = copy_of {
            let original = pages.get(original).and_then(Option::as_ref);
            memory.copy_from_slice(original.ok_or_else(|| Error("a page to copy is not open".into()))?);
        }
        pages.resize_with(pages.len().max(page + 1), || None);
        pages[page] = Some(memory);
        Ok(())
    }

    pub fn close(&mut self, kind: PageKind, page: usize) {
        self.pages[kind as usize].get_mut(page).map(Option::take);
    }

    pub fn is_open(&self, kind: PageKind, page: usize) -> bool {
        self.pages[kind as usize].get(page).is_some_and(Option::is_some)
    }

    pub(crate) fn contents(&mut self, kind: PageKind, page: usize) -> Result<&mut [u8]> {
        let page = self.pages[kind as usize]
            .get_mut(page)
            .and_then(Option::as_mut)
            .ok_or_else(|| Error("a page is not open".into()))?;
        Ok(&mut bytemuck::cast_slice_mut(page)[..self.bytes[kind as usize]])
    }

    /// The recurrent states, by their numbers.
    pub(crate) fn states(&mut self) -> &mut [Option<Floats>] {
        &mut self.pages[PageKind::State as usize]
    }

    fn layout(&self, layer: usize) -> LayerLayout {
        self.layers[layer].expect("a layer with attention")
    }

    pub fn cache<'a>(&'a self, layer: usize, segment: &'a Segment) -> KvCache<'a> {
        let layout = self.layout(layer);
        let (table, first) = segment.table(layout.kind);
        KvCache::new(layout, &self.pages[layout.kind as usize], table, first)
    }

    /// Stores an indexer's key for the block that holds `position`.
    pub(crate) fn store_block_key(
        &mut self,
        layer: usize,
        segment: &Segment,
        position: usize,
        block: usize,
        key: &[f32],
    ) {
        let layout = self.layout(layer);
        let (table, first) = segment.table(layout.kind);
        let page = self.pages[layout.kind as usize][table[position / PAGE - first]].as_mut().expect("an open page");
        page[layout.end() / size_of::<f32>() + position % PAGE / block * key.len()..][..key.len()].copy_from_slice(key);
    }

    /// `row(i)` holds the keys of all heads, then any values, for row `i` of `batch`.
    pub fn store<'a>(
        &mut self,
        pool: &mut Pool,
        layer: usize,
        batch: &Batch,
        row: impl Fn(usize) -> &'a [f32] + Sync,
    ) -> Result<()> {
        let layout = self.layout(layer);
        let writes = writes(batch, layout.kind);
        let mut tiles = Vec::new();
        let mut pages = self.pages[layout.kind as usize].iter_mut();
        let mut next = 0;
        for write in &writes {
            let page = write.page.checked_sub(next).and_then(|skipped| pages.nth(skipped)?.as_mut());
            let page = page.ok_or_else(|| Error("a KV page is written by two segments, or is not open".into()))?;
            let bytes = &mut bytemuck::cast_slice_mut::<_, u8>(page)[layout.offset..];
            tiles.extend((0..layout.heads).zip(bytes.chunks_mut(layout.tile_bytes())).map(|tile| (write, tile)));
            next = write.page + 1;
        }
        // By head, as attention is, so that a tile tends to be written by the core that reads it.
        pool.for_chunks(&mut tiles, 1, |_, task| {
            let (write, (head, tile)) = &mut task[0];
            let size = layout.head_size;
            let value_head = *head + usize::from(layout.stores_values) * layout.heads;
            let key_and_value = |row: &'a [f32]| [*head, value_head].map(|head| &row[head * size..][..size]);
            layout.store(tile, write.first, write.rows.clone().map(&row).map(key_and_value));
        });
        Ok(())
    }
}

/// In the order of the pages' numbers.
fn writes(batch: &Batch, kind: PageKind) -> Vec<Write> {
    let mut writes = Vec::new();
    for (segment, mut rows) in batch.rows() {
        let (table, first_page) = segment.table(kind);
        while !rows.is_empty() {
            let position = segment.positions().end - rows.len();
            let first = position % PAGE;
            let end = rows.end.min(rows.start + PAGE - first);
            writes.push(Write { page: table[position / PAGE - first_page], first, rows: rows.start..end });
            rows.start = end;
        }
    }
    writes.sort_by_key(|write| write.page);
    writes
}
