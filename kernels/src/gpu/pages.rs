//! A GPU's pages. heads.h has the layout of a KV page.

use super::driver::{Address, Driver};
use crate::{AttentionShape, Error, IndexerShape, KvType, MixerShape, PAGE, PageKind, Result, Shape};

/// Beyond the first, memory is taken for this many KV pages at a time. It is kept until the back end ends.
pub const SLAB_PAGES: usize = 16;

/// Of a layer's keys and values in one page. An indexer's keys follow them.
pub fn head_bytes(shape: &AttentionShape, kv_type: KvType) -> usize {
    let row = shape.head_size * kv_type.element_bytes() + 2 * kv_type.scales(shape.head_size);
    (shape.kv_heads * PAGE * row) << usize::from(shape.latent.is_none())
}

/// By [`PageKind`].
pub fn page_bytes(shape: &Shape, kv_type: KvType) -> [usize; 3] {
    Pages::new(shape, kv_type).bytes
}

pub struct Pages {
    pub layer_offsets: Vec<u64>,
    /// By [`PageKind`]: the size of a page, and where each is by its number.
    pub bytes: [usize; 3],
    addresses: [Vec<Address>; 3],
}

impl Pages {
    pub fn new(shape: &Shape, kv_type: KvType) -> Pages {
        let mut bytes = [0, 0, shape.state_len() * size_of::<f32>()];
        let offset = |mixer: &MixerShape| {
            let Some(shape) = mixer.attention() else { return 0 };
            let end = &mut bytes[shape.page_kind() as usize];
            let next = *end + head_bytes(shape, kv_type) + shape.indexer.as_ref().map_or(0, IndexerShape::page_bytes);
            std::mem::replace(end, next) as u64
        };
        Pages { layer_offsets: shape.mixers.iter().map(offset).collect(), bytes, addresses: Default::default() }
    }

    pub fn address(&self, kind: PageKind, page: usize) -> Option<Address> {
        self.addresses[kind as usize].get(page).copied()
    }

    /// The address of a page that must be open.
    pub fn open(&self, kind: PageKind, page: usize) -> Result<Address> {
        self.address(kind, page).ok_or_else(|| Error("a page is not open".into()))
    }

    pub fn add(&mut self, driver: &mut dyn Driver, kind: PageKind, count: usize) -> Result<()> {
        let bytes = self.bytes[kind as usize].max(16);
        let first = driver.allocate(count * bytes)?;
        self.addresses[kind as usize].extend((first..).step_by(bytes).take(count));
        Ok(())
    }
}
