//! Joins the two sides: the calling thread runs the model, and another one speaks HTTP.

use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};

use particle_engine::{Error, Result, Runner, Sampler, Tokenizer, disk};

use crate::api::Context;
use crate::grammar::Grammars;
use crate::http::{Routes, listen};
use crate::metrics::SharedMetrics;
use crate::options::Options;
use crate::served::Served;
use crate::work::{Folder, Worker};

pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    options: Options,
}

impl Server {
    /// Checks the options and takes the port. Connections wait until [`Server::run`].
    pub fn bind(address: SocketAddr, options: Options) -> Result<Server> {
        let refuse = |cause: String| Err(Error::Invalid(cause));
        match &options.access.api_key {
            Some(key) if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) => {
                return refuse("the API key must be printable ASCII, without spaces, and not empty".into());
            }
            None if !address.ip().is_loopback() => {
                let advice = "set PARTICLE_API_KEY, or pass --api-key-file";
                return refuse(format!("other machines can reach {}, so it needs an API key: {advice}", address.ip()));
            }
            _ => {}
        }
        Sampler::new(options.defaults.sampling)?;
        if let Some(folder) = &options.caching.folder {
            if options.caching.memory.is_some_and(|size| size.0 == 0) {
                return refuse("--prefix-cache-dir needs a --prefix-cache above 0".into());
            }
            disk::create_private_folder(folder)?;
        }
        let bound = TcpListener::bind(address).and_then(|listener| Ok((listener.local_addr()?, listener)));
        let (address, listener) =
            bound.map_err(|cause| Error::Invalid(format!("cannot listen on {address}: {cause}")))?;
        Ok(Server { listener, address, options })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `stop` is set, and then until the requests in progress have ended.
    pub fn run(self, runner: Runner, tokenizer: Tokenizer, stop: Arc<AtomicBool>) -> Result<()> {
        let Server { listener, options, .. } = self;
        tokenizer.warm_up()?;
        let served = Arc::new(Served::new(&runner, tokenizer, options.alias.clone()));
        let metrics = SharedMetrics::default();
        let caching = &options.caching;
        let folder =
            caching.folder.as_deref().map(|path| Folder::open(path, caching.folder_size, &runner)).transpose()?;
        let worker = Worker::new(runner, served.clone(), folder, &options, metrics.clone());

        let Options { access, defaults, max_queue, client_timeout, drain_timeout, .. } = options;
        let started = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let context = Context { served, defaults, grammars: Grammars::default(), started };
        let (sender, requests) = mpsc::channel();
        let routes = Routes::new(context, access, sender, metrics, max_queue, client_timeout);
        let http = std::thread::spawn(move || listen(listener, routes, &stop, drain_timeout));
        worker.run(&requests);
        let outcome = http.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        outcome.map_err(|cause| Error::Invalid(format!("cannot serve: {cause}")))
    }
}
