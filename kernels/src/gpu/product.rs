//! What describes a matrix product.

use super::arguments::Tile;
use super::driver::Address;
use super::state::Input;
use crate::Matrix;

/// The values are those of the `THEN_` macros in product.h.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Then {
    Store,
    Add,
    Gate,
    Up,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Projection,
    /// Decides which weights run, so its input is never rounded.
    Router,
    Ffn,
    /// Takes a few rows at a time, so never in halves.
    Head,
}

/// A matrix, the up matrix that goes with it if it is a gate, and their biases.
#[derive(Clone, Copy, Default)]
pub struct Pair {
    pub weights: Address,
    pub up: Address,
    pub bias: Address,
    pub up_bias: Address,
}

impl Pair {
    pub fn tile(self, first: usize, count: usize) -> Tile {
        let Pair { weights, up, bias, up_bias } = self;
        Tile { weights, up, bias, up_bias, first: first as u32, count: count as u32 }
    }
}

#[derive(Clone, Copy)]
pub enum Tiles<'a> {
    /// Every token, with one matrix.
    Direct(Pair),
    /// Experts and their branches.
    Listed(&'a [(Pair, &'a [u32])]),
    /// The same, but a kernel has made the list. It has a tile for each of `count` branches, many of them empty.
    Routed { tiles: Address, order: Address, count: usize },
    /// So many matrices, one after another. Each token has a row of input and of output for each.
    Heads(Address, usize),
    /// One token's experts, which the kernel itself picks from a table: `count` of them, with the shared one.
    Picked { table: Address, count: usize },
    /// Some of one token's `count` experts, which the host has found.
    Given { tiles: &'a [Tile], count: usize },
    /// All of them, once the host has said where they are.
    Answered { tiles: Address, count: usize },
}

#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub role: Role,
    /// Gives the format and shape; the addresses are in `tiles`.
    pub like: &'a Matrix,
    pub tiles: Tiles<'a>,
    pub input: Input,
    pub output: Address,
    pub stride: usize,
    pub then: Then,
    pub scale: f32,
    pub is_biased: bool,
}

impl<'a> Product<'a> {
    pub fn new(role: Role, like: &'a Matrix, tiles: Tiles<'a>, input: Input, output: Address) -> Product<'a> {
        Product { role, like, tiles, input, output, stride: like.rows, then: Then::Store, scale: 1.0, is_biased: false }
    }

    /// A gate and an up matrix take turns as the rows of one product.
    pub fn matrices(&self) -> usize {
        if self.then == Then::Gate { 2 } else { 1 }
    }

    /// Whether it can run beside other launches: its weights are known, and it does not read its output.
    pub fn may_join(&self) -> bool {
        matches!(self.tiles, Tiles::Direct(_)) && matches!(self.then, Then::Store | Then::Gate)
    }

    pub fn rows(&self) -> usize {
        self.matrices() * self.like.rows
    }
}
