//! What the scheduler keeps between operations.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use super::arguments::{Tile, TileKind, after};
use super::buffers::Buffers;
use super::driver::{Address, Driver, Traits};
use super::kernel::preamble;
use super::overlap::{Forecaster, Group};
use super::pages::Pages;
use super::queue::Queue;
use super::step::Step;
use super::variants::Chosen;
use super::weights::Weights;
use crate::choice::FormatsSeen;
use crate::cpu::Mailbox;
use crate::routing::Routes;
use crate::{Batch, Buffer, Capacity, Choice, Ffn, Matrix, PageKind, Pick, Result, Rope, Router, Shape, View};

/// See inputs.h.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    F32,
    Q8,
    F16,
    /// For weights whose pieces have their runs so far apart.
    Woven(usize),
}

/// Rows of floats, which go through an RMS norm first unless `norm` is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Input {
    pub address: Address,
    pub norm: Address,
    pub tokens: usize,
    pub kind: InputKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputKind {
    /// A block's input, which several products read.
    Normed,
    Tokens,
    /// A row for each pick.
    Branches,
}

/// What has run so far.
#[derive(Default)]
pub struct Ran {
    pub(super) formats: FormatsSeen,
    /// By setting.
    pub tensor_cores: BTreeMap<&'static str, TensorUse>,
    pub ignored_a_split: bool,
}

/// Whether work that could take tensor cores has gone with them, and without.
#[derive(Clone, Copy, Default)]
pub struct TensorUse {
    pub with: bool,
    pub without: bool,
}

impl Ran {
    pub fn note(&mut self, setting: &'static str, with_tensor_cores: bool) {
        let used = self.tensor_cores.entry(setting).or_default();
        used.with |= with_tensor_cores;
        used.without |= !with_tensor_cores;
    }
}

/// How much of a router's result the host has.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Fetched {
    #[default]
    Nothing,
    Picks,
    Scores,
}

/// The state of the last router.
#[derive(Default)]
pub struct Routing {
    pub router: Option<Router>,
    pub bias: Address,
    pub routes: Routes,
    pub fetched: Fetched,
    /// Whether the picks may differ from what a kernel would work out from the logits.
    pub is_overruled: bool,
    pub early: Option<Early>,
}

/// A router that has been started early, and whose picks come to the host with those of the last one.
pub struct Early {
    pub weights: Address,
    pub bias: Address,
    pub picks: Option<Vec<Pick>>,
}

/// One token's experts, whose down matrices wait for the end of the layer.
pub struct Fused {
    pub table: Arc<Table>,
    pub kind: TileKind,
    /// If they are given: the down matrix of each branch that has run, with the shared expert's last.
    pub downs: Vec<Tile>,
}

/// A layer whose question has been listed.
pub struct Unanswered {
    pub table: Arc<Table>,
    /// The queue's count after the kernel that waits for the answer.
    pub listen: usize,
}

/// The CPU's side of a GPU that it computes some experts for.
pub struct Help {
    pub(crate) mailbox: Mailbox,
    pub address: Address,
    /// The branches that it has been given, until a kernel waits for them.
    pub awaited: Vec<u32>,
    /// The rows that have come to the host with a step's routes, and their values.
    pub input: Option<Input>,
    pub values: Vec<f32>,
}

/// A layer whose experts are alike.
pub struct Table {
    /// 0 if they are streamed.
    pub address: Address,
    /// Its first expert.
    pub like: Ffn,
    /// Whether the shared expert has the same formats and shape, and so runs with the others.
    pub has_shared: bool,
    /// Of one token, with such a shared expert's.
    pub branches: usize,
    /// Whether they fit the fused kernels.
    pub can_fuse: bool,
}

pub struct Gpu {
    pub shape: Shape,
    pub capacity: Capacity,
    pub traits: Traits,
    pub chosen: Chosen,
    pub queue: Queue,
    pub weights: Weights,
    pub buffers: Buffers,
    pub pages: Pages,
    pub ropes: Vec<Rope>,
    /// By [`Buffer`].
    pub widths: [usize; Buffer::ALL.len()],
    pub batch: Batch,
    pub step: Step,
    /// The weights of the last norm. It is applied by whatever reads its result, so decoding needs no kernel for it.
    /// 0 if `Normed` has been written.
    pub norm: Address,
    /// What `buffers.normed` holds.
    pub converted: Option<(Input, Form)>,
    pub routing: Routing,
    /// By the host's address of their first expert.
    pub tables: HashMap<usize, Option<Arc<Table>>>,
    pub group: Group,
    pub forecaster: Option<Forecaster>,
    /// The queue's count after the last kernel that lists experts. Their input is converted beside it.
    pub list_launch: usize,
    pub fused: Option<Fused>,
    /// The oldest first, and the answer to the one that has been heard.
    pub unanswered: VecDeque<Unanswered>,
    pub answer: Option<Vec<Tile>>,
    /// Where the shared expert has left its rows.
    pub shared_output: Address,
    pub ran: Ran,
    pub help: Option<Help>,
    /// What was last read.
    pub values: Vec<f32>,
}

impl Gpu {
    pub fn new(mut driver: Box<dyn Driver>, shape: &Shape, capacity: Capacity, choice: &Choice) -> Result<Gpu> {
        let traits = driver.traits();
        let chosen = Chosen::new(traits, shape, choice)?;
        let mut pages = Pages::new(shape, choice.kv_type);
        pages.add(&mut *driver, PageKind::Full, capacity.pages)?;
        let buffers = Buffers::allocate(&mut *driver, shape, capacity)?;
        let logit_bytes = 4 * Capacity::LOGIT_ROWS * shape.vocabulary;
        Ok(Gpu {
            queue: Queue::new(driver, preamble(traits.device, shape, choice.kv_type), logit_bytes)?,
            shape: shape.clone(),
            capacity,
            traits,
            chosen,
            weights: Weights::default(),
            pages,
            ropes: shape.ropes().into_iter().cloned().collect(),
            widths: Buffer::ALL.map(|buffer| shape.width(buffer)),
            batch: Batch::default(),
            step: Step::new(buffers.step, Step::usual_words(shape, capacity)),
            buffers,
            norm: 0,
            converted: None,
            routing: Routing::default(),
            tables: HashMap::new(),
            group: Group::default(),
            forecaster: None,
            list_launch: usize::MAX,
            fused: None,
            unanswered: VecDeque::new(),
            answer: None,
            shared_output: 0,
            ran: Ran::default(),
            help: None,
            values: Vec::new(),
        })
    }

    /// A rehearsal may name experts that will be streamed.
    pub fn address(&self, matrix: &Matrix) -> Result<Address> {
        self.weights.address(matrix).or_else(|cause| if self.queue.rehearsing { Ok(16) } else { Err(cause) })
    }

    /// 0 for none.
    pub fn address_of(&self, matrix: Option<&Matrix>) -> Result<Address> {
        matrix.map_or(Ok(0), |matrix| self.address(matrix))
    }

    /// Where a view starts, if it fits its buffer.
    pub fn start_of(&self, view: View) -> Result<Address> {
        view.check(self.widths[view.buffer as usize])?;
        Ok(after(self.buffers[view.buffer], view.column))
    }

    pub fn input(&self, buffer: Buffer) -> Input {
        let plain =
            Input { address: self.buffers[buffer], norm: 0, tokens: self.batch.tokens(), kind: InputKind::Tokens };
        match buffer {
            Buffer::Normed if self.norm != 0 => self.normalized_by(self.norm),
            Buffer::Normed => Input { kind: InputKind::Normed, ..plain },
            _ => plain,
        }
    }

    /// `Normed` is from now on the residual through `norm`, or if that is 0 its own buffer.
    pub fn renew_normed(&mut self, norm: Address) {
        self.norm = norm;
        self.converted = None;
        self.help.iter_mut().for_each(|help| help.input = None);
    }

    pub fn normalized_by(&self, norm: Address) -> Input {
        Input { norm, kind: InputKind::Normed, ..self.input(Buffer::Residual) }
    }

    pub fn cos_sin(&self, rope: &Rope) -> Address {
        self.step.cos_sin[self.ropes.iter().position(|own| own == rope).expect("one of the model's")]
    }
}
