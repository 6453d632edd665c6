//! Keeps out other machines, and the web pages that this machine's browser shows.

use std::net::IpAddr;

use hyper::http::uri::Authority;
use hyper::{HeaderMap, StatusCode, header};
use subtle::ConstantTimeEq;

use crate::failure::{Failure, Outcome};
use crate::options::Access;

impl Access {
    /// A page can reach a loopback address, under its own origin or under a name that it has pointed here.
    pub(super) fn check_source(&self, headers: &HeaderMap, local: IpAddr) -> Outcome<()> {
        let refuse = |cause| Err(Failure::new(StatusCode::FORBIDDEN, cause));
        let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
        if !host.parse().is_ok_and(|authority: Authority| self.is_own(authority.host(), local)) {
            return refuse("the `Host` header is not a name of this server; see --allow-host");
        }
        let is_allowed = |origin: &[u8]| {
            origin.strip_prefix(b"http://") == Some(host.as_bytes())
                || self.origins.iter().any(|it| it.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin))
        };
        if !headers.get_all(header::ORIGIN).iter().all(|origin| is_allowed(origin.as_bytes())) {
            return refuse("pages of this `Origin` may not call this server; see --allow-origin");
        }
        Ok(())
    }

    fn is_own(&self, name: &str, local: IpAddr) -> bool {
        let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
        address.is_ok_and(|address| address.is_loopback() || address == local.to_canonical())
            || self.hosts.iter().map(String::as_str).chain(["localhost"]).any(|own| own.eq_ignore_ascii_case(name))
    }

    pub(super) fn check_key(&self, headers: &HeaderMap) -> Outcome<()> {
        let Some(key) = &self.api_key else { return Ok(()) };
        let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        match given {
            Some((scheme, token))
                if scheme.eq_ignore_ascii_case("bearer") && token.as_bytes().ct_eq(key.as_bytes()).into() =>
            {
                Ok(())
            }
            _ => {
                let cause = "the API key is missing or wrong; send `Authorization: Bearer KEY`";
                Err(Failure::new(StatusCode::UNAUTHORIZED, cause).with_code("invalid_api_key"))
            }
        }
    }
}
