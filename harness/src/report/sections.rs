//! The sections of a report, in order, with their tables.

use particle_engine::Operation;
use serde_json::Value;

use super::document::{Document, Plot, Section, Table};
use super::numbers::{cell, percent, size, with_interval};
use super::summary::{Figures, Summary};
use super::{curves, experts, findings, number, plots, quality, roofline, sweeps, trend};
use crate::parity::Distance;
use crate::plan::{Method, Phase, Role, Start, describe};
use crate::record::Record;
use crate::verdict::{Verdict, noise_band};

pub fn document(summary: &Summary) -> Document {
    let only_plots = |title, lead, plots| Section { title, lead, plots, ..Section::default() };
    let sections = [
        verdict(summary),
        only_plots(
            "Speed-ups",
            "Each arm's speed over the baseline's, with its 95% interval. The grey band is the noise: how far the \
             baseline may differ from itself.",
            plots::speedups(summary),
        ),
        only_plots("Speeds", "Each arm's median speed.", plots::speeds(summary)),
        quality::on_text(summary),
        quality::on_questions(summary),
        parity(summary),
        only_plots(
            "Rounds",
            "Speed in the order measured. A hollow point is a disturbed pass.",
            curves::rounds(summary),
        ),
        latency(summary),
        operations(summary),
        only_plots(
            "Bandwidth",
            "Weights read by decoding, against the memory bandwidth measured on the machine. A model that fits the \
             processor's caches can exceed it.",
            plots::bandwidth(summary),
        ),
        only_plots(
            "Roofline",
            "Operations left of a slope's end are bound by reading, and the others by arithmetic. The ceilings were \
             measured on this machine. Weights that stay in the processor's caches can exceed the memory's.",
            roofline::plots(summary),
        ),
        cache(summary),
        only_plots(
            "Experts",
            "What the scalar reference's routers picked, on the tokens that parity checked.",
            experts(summary),
        ),
        memory(summary),
        only_plots("Sweeps", "Speed against each swept key.", sweeps::plots(summary)),
        only_plots(
            "Trend",
            "The merged runs in the order given. Speeds compare only within a machine.",
            trend::plots(summary),
        ),
        arms(summary),
        setup(summary),
    ];
    let sections = sections.into_iter().enumerate().filter(|(place, section)| *place == 0 || !section.is_empty());
    let sections = sections.map(|(_, section)| section).collect();
    Document { title: summary.name.clone(), headline: findings::headline(summary), sections }
}

fn verdict(summary: &Summary) -> Section {
    let row = |figures: &Figures| {
        let record = figures.record;
        let role = figures.arm.role;
        let judged = figures.speedup(record.plan.judged());
        let remark = match (role, judged) {
            (Role::Control, _) => {
                noise_band(record, record.plan.judged()).map(|band| format!("noise ±{}", percent(band - 1.0)))
            }
            (_, Some(speedup)) if 2 * speedup.disturbed_rounds > speedup.rounds => {
                Some("needs a quieter machine".into())
            }
            (_, Some(speedup)) => {
                let kind = if speedup.disturbed_rounds > 0 { "undisturbed rounds" } else { "rounds" };
                speedup.rounds_needed.map(|rounds| format!("needs about {rounds} {kind}"))
            }
            _ => figures.failure.map(|_| "did not finish".into()),
        };
        let [decode, prefill] = Phase::BOTH.map(|phase| cell(figures.speedup(phase), findings::ratio));
        [
            figures.title.clone(),
            cell(figures.verdict.filter(|_| role == Role::Candidate), |verdict: Verdict| verdict.name().into()),
            gate(figures).into(),
            cell(figures.decode_tps, number),
            decode,
            cell(figures.prefill_tps, number),
            prefill,
            cell(figures.start_to_token_s.filter(|_| figures.arm.start == Start::Cold), number),
            remark.unwrap_or_default(),
        ]
    };
    let head = [
        "Arm",
        "Verdict",
        "Parity",
        "Decode tok/s",
        "Decode speed-up",
        "Prefill tok/s",
        "Prefill speed-up",
        "Cold start to token, s",
        "Remark",
    ];
    Section {
        title: "Verdict",
        lead: "Speeds are medians. Ratios are paired by round, and their 95% intervals hold for all candidates together.",
        table: Table::new(head, summary.arms().map(row)),
        notes: findings::notes(summary),
        plots: Vec::new(),
        is_printed: true,
    }
}

fn gate(figures: &Figures) -> &'static str {
    match &figures.log.parity {
        _ if figures.arm.role == Role::Control => "",
        Some(parity) => parity.status(figures.arm),
        None => "unchecked",
    }
}

fn parity(summary: &Summary) -> Section {
    let row = |figures: &Figures| {
        let parity = figures.log.parity.as_ref()?;
        let distance = Distance::over(&parity.reference_rows);
        let flips = parity.router_flips.as_ref();
        let local = parity.local.as_ref();
        Some([
            figures.title.clone(),
            gate(figures).into(),
            cell(local, |local| format!("{}, up to {}", local.positions, local.last_position)),
            cell(local, |local| number(local.worst.excess)),
            distance.positions.to_string(),
            number(distance.mean_kl),
            number(distance.max_abs),
            percent(distance.top1),
            format!("{}/{}", parity.greedy.matched, parity.greedy.expected.len()),
            cell(flips, |flips| format!("{}/{}", flips.flips, flips.decisions)),
            cell(flips.filter(|flips| flips.flips > 0), |flips| number(flips.largest_margin)),
            cell(parity.pinned.as_ref(), |pinned| number(pinned.mean_kl)),
            cell(parity.from_baseline(), |bits| bits.mismatched_bits.to_string()),
        ])
    };
    let head = [
        "Arm",
        "Parity",
        "Checked locally",
        "Error over limit",
        "Positions",
        "Mean KL",
        "Largest error",
        "Top-1",
        "Greedy tokens",
        "Router flips",
        "Widest flipped margin",
        "KL, routing pinned",
        "Bits unlike baseline",
    ];
    Section {
        title: "Parity",
        lead: "Locally, each operation against its definition, on the arm's own input: an error over the limit of more \
               than 1 is a fault. Then what all errors add up to: every logit against the scalar reference's.",
        table: Table::new(head, summary.arms().filter_map(row)),
        plots: curves::errors(summary),
        ..Section::default()
    }
}

fn experts(summary: &Summary) -> Vec<Plot> {
    let plots = |figures: &Figures| {
        let usage = figures.log.parity.as_ref()?.expert_use.as_ref()?;
        Some(experts::plots(usage, &figures.record.plan.arms[0].model, &figures.record.tokens_origin))
    };
    summary.arms().find_map(plots).unwrap_or_default()
}

fn latency(summary: &Summary) -> Section {
    let row = |figures: &Figures| {
        let [load, first, from_start] = [figures.load_s, figures.first_token_s, figures.start_to_token_s]
            .map(|seconds| cell(seconds.map(|s| s * 1e3), number));
        let steps = figures.token_latency_ms.map(|ms| [ms.p50, ms.p90, ms.p99].map(number)).unwrap_or_default();
        let [p50, p90, p99] = steps;
        [figures.title.clone(), load, first, from_start, p50, p90, p99, cell(figures.decode_gb_per_s, number)]
    };
    let head = ["Arm", "Load", "First token", "From the start", "Step p50", "Step p90", "Step p99", "Decode GB/s"];
    Section {
        title: "Latency",
        lead: "Milliseconds: to load, from there to the first token, from the start of the process to that token, and for each later token.",
        table: Table::new(head, summary.distinct().map(row)),
        plots: plots::latency(summary),
        ..Section::default()
    }
}

fn operations(summary: &Summary) -> Section {
    let show = |interval| with_interval(interval, number);
    let mut rows = Vec::new();
    for figures in summary.distinct() {
        let [decode, prefill] = Phase::BOTH.map(|phase| &figures.operations[phase.name()]);
        for name in Operation::ALL.iter().map(|operation| operation.name()) {
            let [decode, prefill] = [decode, prefill].map(|times| times.get(name));
            rows.push([
                format!("{}: {name}", figures.title),
                cell(decode.map(|time| time.ms_per_token), show),
                cell(decode.and_then(|time| time.speedup), show),
                cell(prefill.map(|time| time.ms_per_token), show),
                cell(prefill.and_then(|time| time.speedup), show),
            ]);
        }
    }
    Section {
        title: "Time by operation",
        lead: "Milliseconds for each token, and the speed-up over the baseline. Each 95% interval holds by itself, so \
               one in twenty will miss.",
        table: Table::new(["Operation", "Decode ms", "Decode speed-up", "Prefill ms", "Prefill speed-up"], rows),
        plots: plots::operations(summary),
        ..Section::default()
    }
}

fn cache(summary: &Summary) -> Section {
    let row = |figures: &Figures| {
        let metric = |name| figures.metric(Phase::Decode, name);
        let per_token = |total: Option<f64>, unit: f64| {
            cell(total.map(|x| x * unit / figures.tokens(Phase::Decode).max(1.0)), number)
        };
        [
            figures.title.clone(),
            cell(figures.reported["kernels"]["expert-cache-slots"].as_str(), String::from),
            cell(figures.hit_rate(Phase::Decode), percent),
            per_token(figures.expert_bytes(Phase::Decode), 1e-6),
            per_token(metric("read_wait_s"), 1e3),
            per_token(metric("compute_s"), 1e3),
            cell(figures.prefetch_precision(Phase::Decode), percent),
            per_token(metric("prefetch_wasted_bytes"), 1e-6),
            cell(figures.expert_bytes(Phase::Prefill), size),
        ]
    };
    let streams = |figures: &&Figures| Phase::BOTH.iter().any(|&phase| figures.expert_bytes(phase).is_some());
    let head = [
        "Arm",
        "Slots",
        "Hits",
        "MB read",
        "Read wait ms",
        "Compute ms",
        "Prefetch precision",
        "MB wasted",
        "Read in prefill",
    ];
    Section {
        title: "Expert cache",
        lead: "For each decoded token, in the arms that stream their experts.",
        table: Table::new(head, summary.distinct().filter(streams).map(row)),
        plots: plots::hits(summary, summary.distinct().filter(streams)),
        ..Section::default()
    }
}

fn memory(summary: &Summary) -> Section {
    let row = |figures: &Figures| {
        Some([
            figures.title.clone(),
            size(figures.peak_rss_bytes? as f64),
            cell(figures.arm.machine_memory, |cap| size(cap as f64)),
            format!("{}, {} cached", figures.arm.start.name(), percent(figures.cached_share_at_start?)),
            cell(figures.disk_read_bytes, size),
            cell(figures.metric(Phase::Decode, "disk_bytes"), |bytes| {
                size(bytes / figures.tokens(Phase::Decode).max(1.0))
            }),
            cell(figures.major_faults, |faults| format!("{faults:.0}")),
            format!("{} / {}", size(figures.swap_in_bytes as f64), size(figures.swap_out_bytes as f64)),
            format!("{}/{}", figures.disturbed_passes, figures.passes.len()),
        ])
    };
    let head = [
        "Arm",
        "Peak resident",
        "Machine memory",
        "Start",
        "Disk reads",
        "In a decode step",
        "Major faults",
        "Swap in / out",
        "Disturbed",
    ];
    Section {
        title: "Memory and swap",
        lead: "As the operating system counted for a pass. Swap is the whole machine's, summed over the arm's passes.",
        table: Table::new(head, summary.arms().filter_map(row)),
        plots: plots::memory(summary),
        ..Section::default()
    }
}

fn arms(summary: &Summary) -> Section {
    let pairs = |object: &Value| -> Vec<(String, String)> {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        object.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), text(value))).collect()
    };
    let row = |figures: &Figures| {
        let arm = figures.arm;
        let inputs = figures.inputs;
        let baseline = &summary.groups[figures.comparison][0];
        let beyond = |own: &Value, known: &Value| {
            let known = pairs(known);
            describe(&Vec::from_iter(pairs(own).into_iter().filter(|pair| !known.contains(pair))))
        };
        let inherited = if arm.role == Role::Baseline { &Value::Null } else { &baseline.reported["settings"] };
        let settings = beyond(&figures.reported["settings"], inherited);
        let kernels = beyond(&figures.reported["kernels"], &figures.reported["settings"]);
        let model = format!("{} ({:.8})", arm.model, inputs.model_fingerprint);
        [figures.title.clone(), model, format!("{} ({:.8})", arm.program, inputs.program_sha256), settings, kernels]
    };
    Section {
        title: "Arms",
        lead: "What each arm really ran, with fingerprints. A candidate lists only what differs from its baseline.",
        table: Table::new(["Arm", "Model", "Program", "Settings", "Fell back to"], summary.distinct().map(row)),
        ..Section::default()
    }
}

fn setup(summary: &Summary) -> Section {
    let row = |arms: &Vec<Figures>| {
        let record = arms[0].record;
        let host = &record.host;
        let build = &record.host.build;
        let work = &record.plan.workload;
        let memory = size(host.memory_bytes as f64);
        let isa = host.isa.join(" ");
        let speed = number(host.memory_gb_per_s);
        [
            record.labelled(&record.plan.experiment),
            format!("{} + {} of {}", work.prompt_tokens, work.decode_tokens, record.tokens_origin),
            arms[0].passes.len().to_string(),
            cell(arms[0].passes.first(), |_| method(record)),
            format!(
                "{}, {} cores, {isa}, {memory} at {speed} GB/s, {} ({:.6})",
                host.cpu, host.cores, host.os, host.id
            ),
            build.to_string(),
        ]
    };
    let clock = summary.results.clock;
    let passes_s: f64 = summary.arms().flat_map(|figures| &figures.log.passes).map(|pass| pass.usage.wall_s).sum();
    let spent = clock.overhead().map(|own| {
        let [passes, checks, own] =
            [passes_s / clock.wall_s, (1.0 - own - passes_s / clock.wall_s).max(0.0), own].map(percent);
        format!("It took {} s: {passes} in passes, {checks} in checks, {own} in the harness.", number(clock.wall_s))
    });
    Section {
        title: "Set-up",
        lead: "The work, the machine and the build.",
        table: Table::new(
            ["Comparison", "Prompt + decode", "Rounds", "Timed by", "Machine", "Build"],
            summary.groups.iter().map(row),
        ),
        notes: spent.into_iter().collect(),
        ..Section::default()
    }
}

pub fn method(record: &Record) -> String {
    match (record.method(), record.logs[0].timing.as_ref().and_then(|timing| timing.reason.as_ref())) {
        (Method::Turns, _) => "turns".into(),
        (Method::Passes, None) => "whole passes".into(),
        (Method::Passes, Some(reason)) => format!("whole passes, as {reason}"),
    }
}
