//! How slow work reports.

/// Hears of slow work: what it is, the bytes done and the bytes in all.
pub type Progress<'a> = &'a mut dyn FnMut(&str, u64, u64);
