//! Text for people: progress bars, tables and the counters of a run.

use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use particle_engine::{Metrics, Size};
use particle_harness::report::printable;
use particle_harness::run::Progress;

/// A `particle_engine::source::Progress` that draws on stderr, if that is a terminal.
pub fn progress() -> impl FnMut(&str, u64, u64) {
    let mut bar = None;
    move |label, done, total| {
        let bar = bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
            ProgressBar::new(total).with_style(style.expect("a valid template")).with_finish(ProgressFinish::AndClear)
        });
        if bar.message() != label {
            bar.reset();
            bar.set_message(label.to_string());
        }
        bar.set_length(total);
        bar.set_position(done);
    }
}

/// An experiment's progress on stderr. It is drawn only between passes, so that it takes no time from them.
pub struct Steps(ProgressBar);

impl Steps {
    pub fn new() -> Steps {
        let style = ProgressStyle::with_template("{bar:24} {percent:>3}% {wide_msg}").expect("a valid template");
        Steps(ProgressBar::new(1000).with_style(style).with_finish(ProgressFinish::AndClear))
    }

    pub fn show(&self, progress: Progress) {
        match progress {
            Progress::Step { what, done } => {
                self.0.set_message(printable(&what));
                self.0.set_position((done * 1000.0) as u64);
            }
            // A terminal that has gone must not end a long run.
            Progress::Note(note) => self.0.suspend(|| writeln!(io::stderr(), "{}", printable(&note)).unwrap_or(())),
        }
    }
}

/// Prints the engine's warnings on stderr from now on.
pub fn show_warnings() {
    struct Stderr;

    impl log::Log for Stderr {
        fn enabled(&self, metadata: &log::Metadata) -> bool {
            metadata.target().starts_with("particle")
        }

        fn log(&self, record: &log::Record) {
            if self.enabled(record.metadata()) {
                let _ = writeln!(io::stderr(), "warning: {}", record.args());
            }
        }

        fn flush(&self) {}
    }
    log::set_max_level(log::LevelFilter::Warn);
    log::set_logger(&Stderr).expect("the only logger");
}

/// Prints aligned columns on stdout.
pub fn table<const N: usize>(rows: &[[String; N]]) -> io::Result<()> {
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        writeln!(io::stdout(), "{}", line.trim_end())
    })
}

/// One line on where a phase's time and bytes went.
pub fn counters(metrics: &Metrics) -> String {
    let mut parts = vec![format!("compute {:.3} s", metrics.compute_s)];
    if let Some((busy, wait)) = metrics.device_s.zip(metrics.device_wait_s) {
        parts.push(format!("GPU busy {busy:.3} s, waited for {wait:.3} s"));
    }
    if let Some(rate) = metrics.hit_rate() {
        parts.push(format!("read wait {:.3} s", metrics.read_wait_s));
        let hits = metrics.hits;
        let guessed = metrics.prefetch_used;
        let misses = metrics.misses;
        parts.push(format!("{hits} hits ({:.0}%), {guessed} prefetched, {misses} misses", 100.0 * rate));
    }
    parts.extend(metrics.bytes_by_source.iter().map(|(source, &bytes)| format!("{} from {source}", Size(bytes))));
    if let Some(tier) = &metrics.tier {
        parts.push(format!(
            "SSD tier {} hits, {} misses, {} written",
            tier.hits,
            tier.misses,
            Size(tier.written_bytes)
        ));
        parts.extend(tier.degraded.then(|| format!("degraded storage, {} damaged experts", tier.damaged)));
    }
    if let Some(precision) = metrics.prefetch_precision() {
        parts.push(format!("prefetch {:.0}% right, {} wasted", 100.0 * precision, Size(metrics.prefetch_wasted_bytes)));
    }
    parts.push(format!("peak {}, {} major faults", Size(metrics.peak_bytes), metrics.major_faults));
    parts.extend(metrics.swap.map(|swap| format!("swap {} in, {} out", Size(swap.in_bytes), Size(swap.out_bytes))));
    parts.join("; ")
}
