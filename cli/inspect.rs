//! `particle inspect`: what a model is, and its memory plan. It reads only the header.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;
use particle_engine::{Model, Plan, Size};
use particle_kernels::MixerShape;

use crate::args::{ModelArgs, SettingsArgs};
use crate::output::table;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// List every tensor instead
    #[arg(long)]
    tensors: bool,
    #[command(flatten)]
    settings: SettingsArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let settings = args.settings.settings()?;
    let model = args.model.open()?;
    if args.tensors {
        let rows = model.gguf.tensors.iter().map(|tensor| {
            [tensor.name.clone(), tensor.format.to_string(), format!("{:?}", tensor.shape), tensor.size().to_string()]
        });
        table(&rows.collect::<Vec<_>>())?;
    } else {
        describe(&model, &settings)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The model comes first, so that it is shown even if no plan can work.
pub fn describe(model: &Model, settings: &particle_engine::Settings) -> Result<()> {
    let print = |rows: Vec<(&str, String)>| {
        table(&Vec::from_iter(rows.into_iter().map(|(name, value)| [format!("{name:14}"), value])))
    };
    print(model_rows(model))?;
    Ok(print(plan_rows(&Plan::new(model, settings)?))?)
}

fn model_rows(model: &Model) -> Vec<(&'static str, String)> {
    let config = &model.config;
    let shape = &model.config.shape;
    let mixture = model.config.shape.mixture;
    let mut census = BTreeMap::<_, usize>::new();
    model.gguf.tensors.iter().for_each(|tensor| *census.entry(tensor.format.to_string()).or_default() += 1);
    let census: Vec<_> = census.iter().map(|(format, count)| format!("{count} {format}")).collect();
    let weights: usize = model.gguf.tensors.iter().map(|tensor| tensor.weights()).sum();
    let bytes: usize = model.gguf.files.iter().map(|file| file.size()).sum();
    let experts = match mixture.experts {
        0 => "none".into(),
        count => {
            format!("{count} a layer, {} used, {} wide, {:?} gating", mixture.top_k, mixture.width, mixture.gating)
        }
    };
    let mut mixers = BTreeMap::<_, usize>::new();
    shape.mixers.iter().for_each(|mixer| *mixers.entry(in_words(mixer)).or_default() += 1);
    let mixers = Vec::from_iter(mixers.iter().map(|(mixer, layers)| format!("{layers} × {mixer}")));
    vec![
        ("model", model.gguf.metadata.path.display().to_string()),
        ("architecture", config.architecture.clone()),
        ("size", format!("{} in {} file(s), {weights} parameters", Size(bytes as u64), model.gguf.files.len())),
        ("tensors", census.join(", ")),
        ("layers", format!("{}, {} of them dense; hidden size {}", shape.layers, config.dense_layers, shape.hidden)),
        ("attention", format!("{}; context {}", mixers.join("; "), config.context)),
        ("experts", experts),
        ("vocabulary", shape.vocabulary.to_string()),
        ("read a token", Size(model.bytes_per_token()).to_string()),
    ]
}

fn in_words(mixer: &MixerShape) -> String {
    let it = match mixer {
        MixerShape::DeltaNet(it) => return format!("delta net, {} heads of {}", it.value_heads, it.head_size),
        MixerShape::Attention(it) => it,
    };
    let mut words = format!("{} heads of {}, {} KV heads", it.heads, it.head_size, it.kv_heads);
    words.extend(it.latent.map(|_| ", latent".to_string()));
    words.extend(it.window.map(|window| format!(", window {window}")));
    words.extend(it.indexer.as_ref().map(|indexer| format!(", best {} positions", indexer.top_blocks * indexer.block)));
    words
}

fn plan_rows(plan: &Plan) -> Vec<(&'static str, String)> {
    let experts = plan.slots.map_or("resident".into(), |slots| format!("streamed through {slots} slots a layer"));
    let experts =
        if plan.pinned > 0 { format!("{experts}, from {} pinned in the host", Size(plan.pinned)) } else { experts };
    let mut rows = vec![
        ("memory plan", format!("{} of a budget of {}, on {}", Size(plan.total()), Size(plan.budget), plan.device)),
        ("  common", Size(plan.common).to_string()),
        ("  experts", format!("{}, {experts}", Size(plan.experts))),
        (
            "  KV cache",
            format!("{} set aside; it may grow to {} positions a sequence", Size(plan.kv_cache), plan.context),
        ),
        ("  scratch", format!("{}; prompts go {} tokens at a time", Size(plan.scratch), plan.batch)),
        ("  overhead", Size(plan.overhead).to_string()),
    ];
    let coarse_head = format!("up to {} more, if greedy replies gain by it", Size(plan.coarse_head));
    rows.extend((plan.coarse_head > 0).then_some(("  coarse head", coarse_head)));
    rows
}
