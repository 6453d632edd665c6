//! One request, with its redirects and retries.

use std::time::Duration;

use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

const MAX_REDIRECTS: usize = 10;
const RETRIES: u32 = 4;
/// Without a word from the server. It doubles with each retry.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// The hub counts requests over five minutes.
const MAX_WAIT: Duration = Duration::from_secs(300);

type Answer = Result<Response<Body>, ureq::Error>;

pub struct Http {
    agent: Agent,
    token: Option<String>,
}

impl Http {
    pub fn new(token: Option<String>) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        #[cfg(target_os = "macos")]
        let tls = tls.provider(ureq::tls::TlsProvider::NativeTls);
        #[cfg(not(target_os = "macos"))]
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but its successor takes minutes to build")]
        let tls = tls.unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        // ureq's own redirects would hand the token to another port of the same host.
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("particle/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(Duration::from_secs(15)))
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_per_read(Some(Duration::from_secs(120)));
        Self { agent: config.build().into(), token }
    }

    /// The last answer, of any status.
    pub fn get(&self, url: &str, range: Option<&str>) -> Answer {
        for retry in 0..RETRIES {
            let response = self.follow(url, range)?;
            let status = response.status();
            let wait = asked_wait(&response).unwrap_or(FIRST_WAIT * 2u32.pow(retry));
            if !(status == 429 || status.is_server_error()) || wait > MAX_WAIT {
                return Ok(response);
            }
            log::warn!("the hub answered {status}; trying again in {} s", wait.as_secs_f32());
            std::thread::sleep(wait);
        }
        self.follow(url, range)
    }

    /// The token goes only to the host and port of `url`: large files come from a storage host.
    fn follow(&self, url: &str, range: Option<&str>) -> Answer {
        let parse = |url: &str| url.parse::<Uri>().map_err(|error| ureq::Error::BadUri(error.to_string()));
        let first = parse(url)?;
        let mut uri = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.agent.get(&uri);
            if let Some(token) = self.token.as_ref().filter(|_| is_same_server(&first, &uri)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", range);
            }
            let response = request.call()?;
            match header(&response, "location").filter(|_| response.status().is_redirection()) {
                Some(location) => uri = parse(&resolved(&uri, location))?,
                None => return Ok(response),
            }
        }
        Err(ureq::Error::TooManyRedirects)
    }
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// From `Retry-After: SECONDS`, or on a 429 from the hub's `RateLimit: "api";r=0;t=SECONDS`.
pub fn asked_wait(response: &Response<Body>) -> Option<Duration> {
    let limit = header(response, "ratelimit").filter(|_| response.status() == 429);
    let reset = limit.and_then(|limit| limit.split(';').find_map(|field| field.trim().strip_prefix("t=")));
    header(response, "retry-after").into_iter().chain(reset).find_map(|text| text.parse().ok()).map(Duration::from_secs)
}

fn is_same_server(first: &Uri, next: &Uri) -> bool {
    let is_as_safe = next.scheme() == first.scheme() || next.scheme_str() == Some("https");
    is_as_safe && next.host() == first.host() && next.port_u16() == first.port_u16()
}

fn resolved(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or_default();
    let authority = base.authority().map(|authority| authority.as_str()).unwrap_or_default();
    let folder = base.path().rsplit_once('/').map_or("", |(folder, _)| folder);
    match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.into(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{authority}{location}"),
        _ => format!("{scheme}://{authority}{folder}/{location}"),
    }
}
