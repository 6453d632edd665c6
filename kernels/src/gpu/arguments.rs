//! What kernels are given. Each struct has the layout of its namesake in the sources, where its fields are explained.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;

macro_rules! structs {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

structs! {
    /// copy.cu
    CopyArguments { from: Address, to: Address, quads: u64 }

    /// prepare.cu
    PrepareArguments { source: Address, norm: Address, out: Address, order: Address }

    /// product.h
    ProductArguments {
        weights: Address,
        up: Address,
        input: Address,
        norm: Address,
        output: Address,
        rows: u64,
        output_stride: u64,
        tokens: u64,
        scale_bits: u64,
        tiles: Address,
        order: Address,
        logits: Address,
        bias: Address,
        shared_output: Address,
    }

    /// product.h
    Tile { weights: Address, up: Address, first: u32, count: u32 }

    /// route.cu
    RouteArguments { logits: Address, bias: Address, scores: Address, ranking: Address, picks: Address }

    /// combine.cu
    CombineArguments { routed: Address, shared_output: Address, picks: Address, residual: Address }

    /// heads.h
    AttentionArguments {
        qkv: Address,
        cos_sin: Address,
        tokens: Address,
        pages: Address,
        query_norm: Address,
        key_norm: Address,
        parts: Address,
        output: Address,
        layer_offset: u64,
        count: u64,
        runs: u64,
    }

    /// heads.h
    Token { row: u32, position: u32, first_page: u32, padding: u32 }
}

/// The size of `count` values in 4-byte words.
pub const fn words<T>(count: usize) -> usize {
    count * size_of::<T>() / 4
}

/// The address `words` after `address`.
pub fn after(address: Address, words: usize) -> Address {
    address + 4 * words as u64
}
