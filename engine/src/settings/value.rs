//! The types that settings have, and their text forms.

use std::marker::PhantomData;
use std::path::PathBuf;

use particle_kernels::Device;
use particle_kernels::registry::{self, Axis, Table};

use crate::policy::{CACHE_POLICIES, PREDICTORS, ROUTE_POLICIES};
use crate::{Size, suggest};

pub(super) trait SettingValue: Sized {
    const IS_SWITCH: bool = false;
    fn parse(text: &str) -> Result<Self, String>;
    fn show(&self) -> String;

    fn choices() -> Vec<&'static str> {
        Vec::new()
    }
}

/// The index of `text` among `choices`, in any letter case.
pub(super) fn position(text: &str, choices: &[&str]) -> Result<usize, String> {
    let found = choices.iter().position(|choice| choice.eq_ignore_ascii_case(text));
    found.ok_or_else(|| format!("`{text}` is not one of {}{}", choices.join(", "), suggest(text, choices)))
}

/// Makes settings of enums from `named_enum!`.
macro_rules! choices {
    ($($type:ty),*) => {$(
        impl SettingValue for $type {
            fn parse(text: &str) -> std::result::Result<Self, String> {
                value::position(text, &Self::choices()).map(|index| Self::ALL[index])
            }

            fn show(&self) -> String {
                self.name().into()
            }

            fn choices() -> Vec<&'static str> {
                Self::ALL.iter().map(|choice| choice.name()).collect()
            }
        }
    )*};
}
pub(super) use choices;

impl SettingValue for bool {
    const IS_SWITCH: bool = true;

    fn parse(text: &str) -> Result<bool, String> {
        position(text, &["true", "false", "on", "off"]).map(|index| index % 2 == 0)
    }

    fn show(&self) -> String {
        self.to_string()
    }

    fn choices() -> Vec<&'static str> {
        vec!["true", "false"]
    }
}

impl<T: SettingValue> SettingValue for Option<T> {
    const IS_SWITCH: bool = T::IS_SWITCH;

    fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("auto") { Ok(None) } else { T::parse(text).map(Some) }
    }

    fn show(&self) -> String {
        self.as_ref().map_or("auto".into(), T::show)
    }

    fn choices() -> Vec<&'static str> {
        let named = T::choices();
        if named.is_empty() { named } else { [vec!["auto"], named].concat() }
    }
}

impl SettingValue for PathBuf {
    fn parse(text: &str) -> Result<PathBuf, String> {
        if text.is_empty() { Err("the path is empty".into()) } else { Ok(text.into()) }
    }

    fn show(&self) -> String {
        self.display().to_string()
    }
}

impl SettingValue for Size {
    fn parse(text: &str) -> Result<Size, String> {
        text.parse()
    }

    /// Rounding would not read back as the same size.
    fn show(&self) -> String {
        let rounded = self.to_string().replace(' ', "");
        if rounded.parse() == Ok(*self) { rounded } else { self.0.to_string() }
    }
}

/// A whole number that text may set from `MIN` to `MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count<const MIN: usize, const MAX: usize>(pub usize);

impl<const MIN: usize, const MAX: usize> SettingValue for Count<MIN, MAX> {
    fn parse(text: &str) -> Result<Self, String> {
        let number = text.parse().ok().filter(|number| (MIN..=MAX).contains(number));
        number.map(Count).ok_or_else(|| format!("`{text}` is not a whole number from {MIN} to {MAX}"))
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

/// A number from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fraction(pub f32);

impl SettingValue for Fraction {
    fn parse(text: &str) -> Result<Self, String> {
        let number = text.parse().ok().filter(|number| (0.0..=1.0).contains(number));
        number.map(Fraction).ok_or_else(|| format!("`{text}` is not a number from 0 to 1"))
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

/// The names on one axis.
pub trait Names {
    /// What `true` means, for a setting that is also a switch. `false` then means `reference`.
    const WHEN_ON: Option<&str> = None;
    fn all() -> Vec<&'static str>;
}

fn variant_names(axis: Axis) -> Vec<&'static str> {
    let mut names = Vec::new();
    for variant in Device::ALL.iter().flat_map(|&device| registry::variants(device, axis)) {
        if !names.contains(&variant.name) {
            names.push(variant.name);
        }
    }
    names
}

fn names_in<F: Copy>(table: &Table<F>) -> Vec<&'static str> {
    table.all().iter().map(|variant| variant.name).collect()
}

macro_rules! names {
    ($($list:ident: $when_on:expr, $all:expr;)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $list;

        impl Names for $list {
            const WHEN_ON: Option<&str> = $when_on;

            fn all() -> Vec<&'static str> {
                $all
            }
        }
    )*};
}

names! {
    Projection: Some("vector"), variant_names(Axis::Projection);
    Attention: None, variant_names(Axis::Attention);
    Routing: None, variant_names(Axis::Routing);
    Grouping: None, variant_names(Axis::Grouping);
    CachePolicy: None, names_in(&CACHE_POLICIES);
    Predictor: None, names_in(&PREDICTORS);
    RoutePolicy: None, names_in(&ROUTE_POLICIES);
    Isa: None, particle_kernels::Isa::NAMES.to_vec();
}

/// One name of the list `L`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name<L>(&'static str, PhantomData<L>);

impl<L> Name<L> {
    pub fn new(name: &'static str) -> Self {
        Name(name, PhantomData)
    }

    pub fn get(self) -> &'static str {
        self.0
    }
}

impl<L: Names> SettingValue for Name<L> {
    const IS_SWITCH: bool = L::WHEN_ON.is_some();

    fn parse(text: &str) -> Result<Self, String> {
        match (L::WHEN_ON, bool::parse(text)) {
            (Some(name), Ok(on)) => Ok(Name::new(if on { name } else { "reference" })),
            _ => position(text, &L::all()).map(|index| Name::new(L::all()[index])),
        }
    }

    fn show(&self) -> String {
        self.0.into()
    }

    fn choices() -> Vec<&'static str> {
        L::all()
    }
}
