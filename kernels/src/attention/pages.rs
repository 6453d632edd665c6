//! The CPU's KV memory. A page holds all layers of some positions, and takes memory only while it is open.

use std::ops::Range;

use super::cache::{KvCache, LayerLayout};
use crate::os::Floats;
use crate::{AttentionShape, Batch, Error, KvType, PAGE, Pool, Result};

pub struct KvPages {
    layers: Vec<LayerLayout>,
    page_bytes: usize,
    pages: Vec<Option<Floats>>,
}

/// Rows of a batch that go into one page, from place `first` on.
struct Write {
    page: usize,
    first: usize,
    rows: Range<usize>,
}

impl KvPages {
    pub fn new(kv_type: KvType, shapes: &[AttentionShape]) -> KvPages {
        let mut layers = Vec::new();
        let mut offset = 0;
        for shape in shapes {
            let layout = LayerLayout { kv_type, heads: shape.kv_heads, head_size: shape.head_size, offset };
            offset += layout.heads * layout.tile_bytes();
            layers.push(layout);
        }
        KvPages { layers, page_bytes: offset, pages: Vec::new() }
    }

    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    pub fn open(&mut self, page: usize, copy_of: Option<usize>) -> Result<()> {
        let mut memory = Floats::new(self.page_bytes / size_of::<f32>())?;
        if let Some(original) = copy_of {
            let original = self.pages.get(original).and_then(Option::as_ref);
            memory.copy_from_slice(original.ok_or_else(|| Error("a KV page to copy is not open".into()))?);
        }
        self.pages.resize_with(self.pages.len().max(page + 1), || None);
        self.pages[page] = Some(memory);
        Ok(())
    }

    pub fn close(&mut self, page: usize) {
        self.pages.get_mut(page).map(Option::take);
    }

    pub fn is_open(&self, page: usize) -> bool {
        self.pages.get(page).is_some_and(Option::is_some)
    }

    /// `table` lists a sequence's pages.
    pub fn cache<'a>(&'a self, layer: usize, table: &'a [usize]) -> KvCache<'a> {
        KvCache::new(self.layers[layer], &self.pages, table)
    }

    /// `row(i)` holds the keys of all heads, then their values, for row `i` of `batch`.
    pub fn store<'a>(
        &mut self,
        pool: &mut Pool,
        layer: usize,
        batch: &Batch,
        row: impl Fn(usize) -> &'a [f32] + Sync,
    ) -> Result<()> {
        let layout = self.layers[layer];
        let writes = writes(batch);
        let mut tiles = Vec::new();
        let mut pages = self.pages.iter_mut();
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
            let key_and_value = |row: &'a [f32]| [*head, layout.heads + *head].map(|head| &row[head * size..][..size]);
            layout.store(tile, write.first, write.rows.clone().map(&row).map(key_and_value));
        });
        Ok(())
    }
}

/// In the order of the pages' numbers.
fn writes(batch: &Batch) -> Vec<Write> {
    let mut writes = Vec::new();
    for (segment, mut rows) in batch.rows() {
        while !rows.is_empty() {
            let position = segment.positions().end - rows.len();
            let first = position % PAGE;
            let end = rows.end.min(rows.start + PAGE - first);
            writes.push(Write { page: segment.pages[position / PAGE], first, rows: rows.start..end });
            rows.start = end;
        }
    }
    writes.sort_by_key(|write| write.page);
    writes
}
