//! One expert at a time: two barriers for each.

use super::{Dispatch, Ready, Split};

pub fn group(_: &Ready) -> Dispatch {
    Dispatch { jobs: vec![0], split: Split::Rows }
}
