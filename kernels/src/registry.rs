//! Every kernel variant, and the back ends that run them.
//!
//! A line in its axis's table gives a variant its property tests, its benchmark, its `validate-kernels` and its name in
//! settings. The first line of a table is the reference, and the second is the default. The GPUs' tables are in
//! gpu/variants.rs.

use std::sync::{Mutex, PoisonError};

pub use crate::attention::ATTENTIONS;
use crate::cpu::Cpu;
pub use crate::projection::PROJECTIONS;
pub use crate::routing::ROUTINGS;
use crate::{Backend, Capacity, Choice, Device, Error, Result, Shape, gpu};

#[derive(Clone, Copy)]
pub struct Variant<F> {
    pub name: &'static str,
    pub about: &'static str,
    /// Whether it promises the reference's bits, and not merely close values.
    pub exact: bool,
    pub run: F,
}

/// A variant that promises the reference's bits.
pub const fn exact<F>(name: &'static str, run: F, about: &'static str) -> Variant<F> {
    Variant { name, about, exact: true, run }
}

/// A variant that reorders sums.
pub const fn close<F>(name: &'static str, run: F, about: &'static str) -> Variant<F> {
    Variant { name, about, exact: false, run }
}

/// The variants of one axis: those of this crate, then those that the program has registered.
pub struct Table<F: 'static>(Mutex<&'static [Variant<F>]>);

impl<F: Copy> Table<F> {
    pub const fn new(variants: &'static [Variant<F>]) -> Table<F> {
        Table(Mutex::new(variants))
    }

    pub fn all(&self) -> &'static [Variant<F>] {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a variant for the rest of the process's life.
    ///
    /// # Panics
    /// If the name is taken.
    pub fn register(&self, variant: Variant<F>) {
        let mut variants = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_taken = variants.iter().any(|other| other.name.eq_ignore_ascii_case(variant.name));
        assert!(!is_taken, "two variants are named `{}`", variant.name);
        *variants = [*variants, &[variant]].concat().leak();
    }
}

/// Declares an axis's table. Each line names a module, which has the variant's name and holds its `$function`.
macro_rules! table {
    ($table:ident: $function:ident as $type:ty { $($name:ident: $parity:ident, $about:literal;)* }) => {
        $(pub(crate) mod $name;)*

        pub static $table: $crate::registry::Table<$type> =
            $crate::registry::Table::new(&[$($crate::registry::$parity(stringify!($name), $name::$function, $about)),*]);
    };
}
pub(crate) use table;

/// The variant called `name` in `table`, or its default. `axis` is the setting to blame.
pub fn find<F>(table: &'static [Variant<F>], axis: &str, name: Option<&str>) -> Result<&'static Variant<F>> {
    let Some(name) = name else { return Ok(&table[1]) };
    table.iter().find(|variant| variant.name == name).ok_or_else(|| {
        let names: Vec<_> = table.iter().map(|variant| variant.name).collect();
        Error(format!("`{axis} = {name}` does not run on this back end, which has {}", names.join(", ")))
    })
}

crate::named_enum!(Axis { Projection = "projection", Attention = "attention", Routing = "routing" });

pub(crate) fn describe<F>(table: &[Variant<F>]) -> Vec<Variant<()>> {
    table.iter().map(|&Variant { name, about, exact, .. }| Variant { name, about, exact, run: () }).collect()
}

/// The variants that a back end has on one axis, without their code.
pub fn variants(device: Device, axis: Axis) -> Vec<Variant<()>> {
    match (device, axis) {
        (Device::Cpu, Axis::Projection) => describe(PROJECTIONS.all()),
        (Device::Cpu, Axis::Attention) => describe(ATTENTIONS.all()),
        (Device::Cpu, Axis::Routing) => describe(ROUTINGS.all()),
        (Device::Cuda | Device::Metal, _) => gpu::variants(device, axis),
    }
}

/// The back ends that this machine can run.
pub fn devices() -> Vec<Device> {
    Device::ALL.iter().copied().filter(|&device| device == Device::Cpu || gpu::is_present(device)).collect()
}

pub fn open(device: Device, shape: &Shape, capacity: Capacity, choice: &Choice) -> Result<Box<dyn Backend>> {
    match device {
        Device::Cpu => Ok(Box::new(Cpu::new(shape, capacity, choice)?)),
        Device::Cuda | Device::Metal => gpu::open(device, shape, capacity, choice),
    }
}
