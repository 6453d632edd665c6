//! Figures as text.

use particle_engine::Size;

use crate::stats::Interval;

/// Three significant digits, or all of a whole part that is longer.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        0.001..1e6 => format!("{value:.*}", (2 - value.abs().log10().floor() as i32).max(0) as usize),
        _ => format!("{value:.1e}"),
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// To three digits or so.
pub fn size(bytes: f64) -> String {
    let unit = 1024f64.powi((bytes.max(1.0).log2() / 10.0) as i32);
    let step = unit * 10f64.powi((bytes / unit).clamp(1.0, 100.0).log10() as i32 - 2);
    Size(((bytes / step).round() * step).round() as u64).to_string()
}

/// `1.23 (1.19 to 1.27)`
pub fn with_interval(interval: Interval, show: impl Fn(f64) -> String) -> String {
    let ends = interval.ends().map(|[low, high]| format!(" ({} to {})", show(low), show(high)));
    show(interval.value) + &ends.unwrap_or_default()
}

/// A figure that is not known is left empty.
pub fn cell<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map(show).unwrap_or_default()
}
