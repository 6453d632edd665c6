//! From values to pixels, and the ticks between them.

use plotters::coord::ranged1d::Ranged;
use plotters::coord::types::RangedCoordf64;

use crate::report::numbers::number;

pub fn range(values: impl IntoIterator<Item = f64>) -> Option<(f64, f64)> {
    let finite = values.into_iter().filter(|value| value.is_finite());
    finite.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

pub struct Axis {
    /// The ends, as logarithms if `log`.
    low: f64,
    high: f64,
    log: bool,
    pub pixels: (i32, i32),
}

impl Axis {
    pub fn over(values: impl IntoIterator<Item = f64>, log: bool, pixels: (i32, i32)) -> Option<Self> {
        let (low, high) = range(values.into_iter().map(|value| if log { value.log10() } else { value }))?;
        let pad = 0.04 * if high - low > 1e-9 * high.abs() { high - low } else { high.abs().max(0.1) };
        Some(Self { low: if low == 0.0 && !log { 0.0 } else { low - pad }, high: high + pad, log, pixels })
    }

    pub fn pixel(&self, value: f64) -> i32 {
        let share = (if self.log { value.log10() } else { value } - self.low) / (self.high - self.low);
        self.pixels.0 + (share.clamp(0.0, 1.0) * f64::from(self.pixels.1 - self.pixels.0)).round() as i32
    }

    pub fn labelled_ticks(&self) -> Vec<(f64, String)> {
        let even = |low: f64, high: f64| RangedCoordf64::from(low..high).key_points(7);
        let decades = self.low.floor() as i32..=self.high.ceil() as i32;
        let ticks = match self.high - self.low {
            _ if !self.log => even(self.low, self.high),
            ..0.8 => even(10f64.powf(self.low), 10f64.powf(self.high)),
            ..2.6 => decades.flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power))).collect(),
            span => decades.step_by(1 + span as usize / 8).map(|power| 10f64.powi(power)).collect(),
        };
        let inside = |tick: &f64| !self.log || (self.low..=self.high).contains(&tick.log10());
        let label = |tick: f64| match tick.abs() {
            0.0 | 0.001..1e6 => format!("{tick:.6}").trim_end_matches('0').trim_end_matches('.').into(),
            _ => number(tick).replace(".0e", "e"),
        };
        ticks.into_iter().filter(inside).map(|tick| (tick, label(tick))).collect()
    }
}
