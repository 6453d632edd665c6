//! One layer's keys and values of one sequence, in tiles of a page's positions.
//!
//! A head's tile is its keys as `[dimension][position]`, then its values as `[position][dimension]`. Both products of
//! attention then multiply one number by a contiguous run. With `q8_0` the keys' scales follow, then the values', each
//! as `[group of dimensions][position]`. In latent attention a value is the start of its key, and only keys are stored.

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::os::Floats;
use crate::simd::Simd;
use crate::{AttentionShape, KvType, PAGE, PageKind, math};

pub(super) trait Element: Pod + Send + Sync {
    const IS_SCALED: bool = false;

    fn load<S: Simd>(s: S, values: &[Self]) -> S::Floats;
    /// Rounds one key or one value, and sets its scales if this type has any.
    fn narrow(values: &[f32], out: &mut [Self], scales: &mut [f16]);
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(s: S, values: &[f32]) -> S::Floats {
        s.load(values)
    }

    fn narrow(values: &[f32], out: &mut [f32], _: &mut [f16]) {
        out.copy_from_slice(values);
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, values: &[f16]) -> S::Floats {
        s.load_f16(values)
    }

    fn narrow(values: &[f32], out: &mut [f16], _: &mut [f16]) {
        out.convert_from_f32_slice(values);
    }
}

impl Element for i8 {
    const IS_SCALED: bool = true;

    #[inline(always)]
    fn load<S: Simd>(s: S, values: &[i8]) -> S::Floats {
        s.load_i8(values)
    }

    fn narrow(values: &[f32], out: &mut [i8], scales: &mut [f16]) {
        for ((values, codes), scale) in values.chunks(KvType::GROUP).zip(out.chunks_mut(KvType::GROUP)).zip(scales) {
            // Comparing bits makes a NaN the largest, so that it reaches the scale.
            let largest = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max));
            let inverse = 127.0 / largest.max(1e-36);
            codes.iter_mut().zip(values).for_each(|(code, value)| *code = math::round(value * inverse).1 as i8);
            *scale = f16::from_f32(largest / 127.0);
        }
    }
}

/// Where one layer lies in every page.
#[derive(Clone, Copy)]
pub(super) struct LayerLayout {
    pub kv_type: KvType,
    pub heads: usize,
    pub head_size: usize,
    pub value_size: usize,
    pub stores_values: bool,
    pub kind: PageKind,
    pub offset: usize,
}

impl LayerLayout {
    pub fn new(kv_type: KvType, shape: &AttentionShape, offset: usize) -> LayerLayout {
        LayerLayout {
            kv_type,
            heads: shape.kv_heads,
            head_size: shape.head_size,
            value_size: shape.value_size(),
            stores_values: shape.latent.is_none(),
            kind: shape.page_kind(),
            offset,
        }
    }

    /// Where the tiles end. An indexer's keys follow.
    pub fn end(&self) -> usize {
        self.offset + self.heads * self.tile_bytes()
    }

    /// A row of values is padded to whole vectors.
    pub fn value_stride(&self) -> usize {
        self.value_size.next_multiple_of(16)
    }

    fn element_bytes(&self) -> usize {
        PAGE * (self.head_size + usize::from(self.stores_values) * self.value_stride()) * self.kv_type.element_bytes()
    }

    pub fn tile_bytes(&self) -> usize {
        let scales = self.kv_type.scales(self.head_size) << usize::from(self.stores_values);
        self.element_bytes() + PAGE * scales * size_of::<f16>()
    }

    /// Stores one head's key and value for each of `rows`, from place `first` of its tile on.
    pub fn store<'a>(&self, tile: &mut [u8], first: usize, rows: impl Iterator<Item = [&'a [f32]; 2]>) {
        match self.kv_type {
            KvType::F32 => self.store_as::<f32>(tile, first, rows),
            KvType::F16 => self.store_as::<f16>(tile, first, rows),
            KvType::Q8_0 => self.store_as::<i8>(tile, first, rows),
        }
    }

    fn store_as<'a, E: Element>(&self, tile: &mut [u8], first: usize, rows: impl Iterator<Item = [&'a [f32]; 2]>) {
        fn set_column<T: Copy>(table: &mut [T], column: usize, values: &[T]) {
            table.as_chunks_mut::<PAGE>().0.iter_mut().zip(values).for_each(|(run, &value)| run[column] = value);
        }
        let size = self.head_size;
        let groups = self.kv_type.scales(size);
        let (elements, all_scales) = tile.split_at_mut(self.element_bytes());
        let (keys, values) = bytemuck::cast_slice_mut::<_, E>(elements).split_at_mut(PAGE * size);
        let mut narrowed = vec![E::zeroed(); size];
        let mut scales = vec![f16::ZERO; 2 * groups];
        for (place, [key, value]) in (first..).zip(rows) {
            E::narrow(key, &mut narrowed, &mut scales[..groups]);
            if self.stores_values {
                E::narrow(value, &mut values[place * self.value_stride()..][..size], &mut scales[groups..]);
            }
            set_column(keys, place, &narrowed);
            set_column(bytemuck::cast_slice_mut(all_scales), place, &scales);
        }
    }
}

pub(super) struct Tile<'a, E> {
    pub keys: &'a [E],
    pub values: &'a [E],
    pub scales: &'a [f16],
}

pub struct KvCache<'a> {
    pub kv_type: KvType,
    pub heads: usize,
    pub head_size: usize,
    pub value_size: usize,
    layout: LayerLayout,
    /// All pages by their numbers, and the numbers of this sequence's, from its page `first` on.
    pages: &'a [Option<Floats>],
    table: &'a [usize],
    first: usize,
}

impl<'a> KvCache<'a> {
    pub(super) fn new(layout: LayerLayout, pages: &'a [Option<Floats>], table: &'a [usize], first: usize) -> Self {
        let LayerLayout { kv_type, heads, head_size, value_size, .. } = layout;
        KvCache { kv_type, heads, head_size, value_size, layout, pages, table, first }
    }

    pub(super) fn stores_values(&self) -> bool {
        self.layout.stores_values
    }

    fn page(&self, index: usize) -> &'a [u8] {
        bytemuck::cast_slice(self.pages[self.table[index - self.first]].as_ref().expect("an open page"))
    }

    /// The indexer's keys in one page: a row for each block.
    pub(super) fn block_keys(&self, index: usize, bytes: usize) -> &'a [f32] {
        bytemuck::cast_slice(&self.page(index)[self.layout.end()..][..bytes])
    }

    pub(super) fn value_stride(&self) -> usize {
        self.layout.value_stride()
    }

    #[inline(always)]
    pub(super) fn tile<E: Element>(&self, index: usize, head: usize) -> Tile<'a, E> {
        let layout = &self.layout;
        let tile = &self.page(index)[layout.offset + head * layout.tile_bytes()..][..layout.tile_bytes()];
        let (elements, scales) = tile.split_at(layout.element_bytes());
        let (keys, values) = bytemuck::cast_slice(elements).split_at(PAGE * layout.head_size);
        Tile { keys, values, scales: bytemuck::cast_slice(scales) }
    }

    pub fn key(&self, position: usize, head: usize, dimension: usize) -> f32 {
        self.element(position, head, dimension * PAGE + position % PAGE, dimension / KvType::GROUP)
    }

    pub fn value(&self, position: usize, head: usize, dimension: usize) -> f32 {
        if !self.stores_values() {
            return self.key(position, head, dimension);
        }
        let index = PAGE * self.head_size + position % PAGE * self.value_stride() + dimension;
        self.element(position, head, index, self.kv_type.scales(self.head_size) + dimension / KvType::GROUP)
    }

    /// `index` counts the tile's keys, then its values, and `group` their scales.
    fn element(&self, position: usize, head: usize, index: usize, group: usize) -> f32 {
        fn at<E: Copy>(tile: &Tile<E>, index: usize) -> E {
            *tile.keys.get(index).unwrap_or_else(|| &tile.values[index - tile.keys.len()])
        }
        match self.kv_type {
            KvType::F32 => at(&self.tile::<f32>(position / PAGE, head), index),
            KvType::F16 => at(&self.tile::<f16>(position / PAGE, head), index).to_f32(),
            KvType::Q8_0 => {
                let tile = self.tile::<i8>(position / PAGE, head);
                f32::from(at(&tile, index)) * tile.scales[group * PAGE + position % PAGE].to_f32()
            }
        }
    }
}
