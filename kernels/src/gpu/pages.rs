//! A GPU's KV memory. heads.h has the layout of a page.

use super::driver::{Address, Driver};
use crate::{AttentionShape, KvType, PAGE, Result, Shape};

/// Beyond the first, memory is taken for this many pages at a time. It is kept until the back end ends.
pub const SLAB_PAGES: usize = 16;

fn layer_bytes(shape: &AttentionShape, kv_type: KvType) -> usize {
    let row = shape.head_size * kv_type.element_bytes() + 2 * kv_type.scales(shape.head_size);
    shape.kv_heads * 2 * PAGE * row
}

pub fn page_bytes(shape: &Shape, kv_type: KvType) -> usize {
    shape.attention.iter().map(|attention| layer_bytes(attention, kv_type)).sum()
}

pub struct Pages {
    pub bytes: usize,
    pub layer_offsets: Vec<u64>,
    /// By page number.
    pub addresses: Vec<Address>,
}

impl Pages {
    pub fn new(shape: &Shape, kv_type: KvType) -> Pages {
        let mut layer_offsets = Vec::new();
        let mut bytes = 0;
        for attention in &shape.attention {
            layer_offsets.push(bytes as u64);
            bytes += layer_bytes(attention, kv_type);
        }
        Pages { bytes, layer_offsets, addresses: Vec::new() }
    }

    pub fn add(&mut self, driver: &mut dyn Driver, count: usize) -> Result<()> {
        let first = driver.allocate(count * self.bytes)?;
        self.addresses.extend((first..).step_by(self.bytes).take(count));
        Ok(())
    }
}
