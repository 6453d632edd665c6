//! `particle serve`.

use std::io::{Write, stderr};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use particle_engine::{Runner, Size, Tokenizer, read_text};
use particle_server::{Access, Batching, Caching, Defaults, Options, Server};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::args::{ModelArgs, SettingsArgs};
use crate::sampling::SamplingArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// A folder with Hugging Face's tokenizer.json [default: tokenizer/ beside the model, or the model's own]
    #[arg(long, value_name = "DIR")]
    tokenizer: Option<PathBuf>,
    /// The model's name in replies [default: its file's]
    #[arg(long, value_name = "NAME")]
    alias: Option<String>,
    /// The address to listen on; any but a loopback address needs an API key
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", value_parser = address)]
    host: IpAddr,
    /// 0 takes any free port
    #[arg(long, value_name = "P", default_value_t = 8080)]
    port: u16,
    /// What clients must send as a bearer token; other users can see a flag, but not the variable or a file
    #[arg(long, value_name = "KEY", env = "PARTICLE_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// A file that holds the API key, in place of --api-key
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// A name by which clients reach this server; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// A web origin, such as http://localhost:3000, whose pages may call this server; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// The most replies that are generated together
    #[arg(long, value_name = "N", default_value_t = Batching::default().parallel)]
    parallel: NonZeroUsize,
    /// The most prompt tokens in a step beside replies in progress [default: 256, or 1024 if experts are streamed]
    #[arg(long, value_name = "N")]
    prompt_chunk: Option<NonZeroUsize>,
    /// The most choices that wait or run
    #[arg(long, value_name = "N", default_value_t = Options::default().max_queue as u32, value_parser = clap::value_parser!(u32).range(1..))]
    max_queue: u32,
    /// Seconds for a client to send its headers, to send its body, or to go on reading
    #[arg(long, value_name = "S", default_value_t = Options::default().client_timeout.as_secs(), value_parser = clap::value_parser!(u64).range(1..=86400))]
    client_timeout: u64,
    /// Seconds that requests in progress get to finish after SIGTERM
    #[arg(long, value_name = "S", default_value_t = Options::default().drain_timeout.as_secs(), value_parser = clap::value_parser!(u64).range(..=86400))]
    drain_timeout: u64,
    /// Memory for the prefixes of past requests; 0 turns reuse off [default: a share of the KV cache, up to 2GiB]
    #[arg(long, value_name = "SIZE")]
    prefix_cache: Option<Size>,
    /// Keep long prompts in this folder, so that they outlast a restart
    #[arg(long, value_name = "DIR")]
    prefix_cache_dir: Option<PathBuf>,
    /// The most that the folder holds
    #[arg(long, value_name = "SIZE", default_value_t = Caching::default().folder_size, requires = "prefix_cache_dir")]
    prefix_cache_dir_size: Size,
    /// The system message of chats that have none
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = DEFAULTS)]
    system: Option<String>,
    /// Ask the model to reason first, if its template can
    #[arg(long, help_heading = DEFAULTS)]
    thinking: bool,
    /// The most tokens in a reply [default: what the context has left in a chat, and 16 in a completion]
    #[arg(long, value_name = "N", help_heading = DEFAULTS)]
    max_new: Option<NonZeroUsize>,
    #[command(flatten, next_help_heading = DEFAULTS)]
    sampling: SamplingArgs,
    #[command(flatten)]
    settings: SettingsArgs,
}

const DEFAULTS: &str = "For requests that do not say";

fn address(text: &str) -> Result<IpAddr> {
    match text.parse() {
        Ok(address) => Ok(address),
        Err(_) if text == "localhost" => Ok(Ipv4Addr::LOCALHOST.into()),
        Err(_) => bail!("it must be an IP address, or `localhost`"),
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let settings = args.settings.settings()?;
    let key_in_file = args.api_key_file.map(|path| read_text(path, 4096)).transpose()?;
    let options = Options {
        alias: args.alias,
        access: Access {
            api_key: key_in_file.map(|key| key.trim().into()).or(args.api_key),
            hosts: args.allow_host,
            origins: args.allow_origin,
        },
        defaults: Defaults {
            sampling: args.sampling.over(Defaults::default().sampling),
            seed: args.sampling.seed,
            max_new: args.max_new.map(usize::from),
            system: args.system,
            thinking: args.thinking,
        },
        batching: Batching { parallel: args.parallel, prompt_chunk: args.prompt_chunk },
        caching: Caching {
            memory: args.prefix_cache,
            folder: args.prefix_cache_dir,
            folder_size: args.prefix_cache_dir_size,
        },
        max_queue: args.max_queue as usize,
        client_timeout: Duration::from_secs(args.client_timeout),
        drain_timeout: Duration::from_secs(args.drain_timeout),
    };
    // Before the model, which may take minutes.
    let server = Server::bind(SocketAddr::new(args.host, args.port), options)?;
    let model = args.model.open()?;
    let tokenizer = Tokenizer::for_model(&model.gguf, args.tokenizer.as_deref())?;
    let runner = Runner::new(model, &settings)?;

    let stop = Arc::default();
    // In this order, the first signal drains and a second one ends the process.
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, Arc::clone(&stop))?;
        signal_hook::flag::register(signal, Arc::clone(&stop))?;
    }
    let _ = writeln!(stderr(), "listening on http://{}, with a context of {}", server.address(), runner.plan().context);
    server.run(runner, tokenizer, stop)?;
    Ok(ExitCode::SUCCESS)
}
