//! Named variants, and the tables that hold them.

use std::sync::{Mutex, PoisonError};

use crate::{Error, Result};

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

/// A variant that reorders sums, or that is approximate.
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

/// Declares an axis's table. Each line names a module that holds the variant's `$function`. The variant has the
/// module's name, unless the line gives it another with `as`.
#[macro_export]
macro_rules! table {
    ($table:ident: $function:ident as $type:ty { $($module:ident $(as $name:literal)?: $parity:ident, $about:literal;)* }) => {
        $(pub(crate) mod $module;)*

        pub static $table: $crate::registry::Table<$type> = $crate::registry::Table::new(&[
            $($crate::registry::$parity([$($name,)? stringify!($module)][0], $module::$function, $about)),*
        ]);
    };
}

/// The variant called `name` in `table`, or its default. `axis` is the setting to blame.
pub fn find<'a, F>(table: &'a [Variant<F>], axis: &str, name: Option<&str>) -> Result<&'a Variant<F>> {
    let Some(name) = name else { return Ok(&table[1]) };
    table.iter().find(|variant| variant.name == name).ok_or_else(|| {
        let names: Vec<_> = table.iter().map(|variant| variant.name).collect();
        Error(format!("`{axis} = {name}` does not run on this back end, which has {}", names.join(", ")))
    })
}

pub fn describe<F>(table: &[Variant<F>]) -> Vec<Variant<()>> {
    table.iter().map(|&Variant { name, about, exact, .. }| Variant { name, about, exact, run: () }).collect()
}
