//! The hub's HTTP interface.

use std::io::{self, Read};
use std::ops::Range;
use std::path::{Component, Path};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::Body;
use ureq::http::Response;

use super::Hub;
use super::http::{Http, asked_wait, header};
use crate::{Error, Result};

/// Pages of a listing to follow, of up to a thousand files each.
const MAX_PAGES: usize = 100;

/// A file of a repository.
#[derive(Deserialize)]
pub struct Entry {
    pub path: String,
    pub size: u64,
    #[serde(rename = "type")]
    kind: String,
    oid: String,
    lfs: Option<Pointer>,
}

#[derive(Deserialize)]
struct Pointer {
    oid: String,
}

impl Entry {
    /// The SHA-256 of a large file, or the Git object ID of a small one. It also names the file's blob.
    pub fn checksum(&self) -> &str {
        self.lfs.as_ref().map_or(&self.oid, |pointer| &pointer.oid)
    }
}

/// Whether `text` is a Git or SHA-256 digest, and so is safe as a file name.
pub fn is_digest(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn failure(name: &str, cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("hf:{name}: {cause}"))
}

/// Requests about one repository.
pub struct Client<'a> {
    hub: &'a Hub,
    pub repo: &'a str,
    http: Http,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, repo: &'a str) -> Self {
        Self { hub, repo, http: Http::new(hub.token.clone()) }
    }

    /// The newest commit of the main branch, and its files.
    pub fn list(&self) -> Result<(String, Vec<Entry>)> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let api = format!("{}/api/models/{}", self.hub.endpoint, self.repo);
        let Revision { sha } = self.json(self.get(&format!("{api}/revision/main"), None)?)?;
        let mut entries = Vec::<Entry>::new();
        let mut url = format!("{api}/tree/{sha}?recursive=true");
        for _ in 0..MAX_PAGES {
            let response = self.get(&url, None)?;
            let link = header(&response, "link");
            let next = link.and_then(|link| link.split_once(">; rel=\"next\"")?.0.rsplit_once('?'));
            // Only the cursor is taken from the link, so that the token goes to no other host.
            let next = next.map(|(_, query)| format!("{api}/tree/{sha}?{query}"));
            entries.extend(self.json::<Vec<Entry>>(response)?.into_iter().filter(|entry| entry.kind == "file"));
            let Some(next) = next else { break };
            url = next;
        }
        let stays_inside = |path: &str| Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
        match entries.iter().find(|entry| !stays_inside(&entry.path) || !is_digest(entry.checksum())) {
            Some(entry) => Err(self.error(format!("the hub lists a bad path or checksum for {:?}", entry.path))),
            None if !is_digest(&sha) => Err(self.error(format!("the hub names a bad commit, {sha:?}"))),
            None => Ok((sha, entries)),
        }
    }

    /// Some bytes of a file, or fewer if the connection breaks.
    pub fn read(&self, commit: &str, entry: &Entry, bytes: Range<u64>) -> Result<impl Read + use<>> {
        const ESCAPED: &percent_encoding::AsciiSet =
            &percent_encoding::NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
        let path = percent_encoding::utf8_percent_encode(&entry.path, ESCAPED);
        let range = match bytes {
            Range { start, end } if end < entry.size => Some(format!("bytes={start}-{}", end - 1)),
            Range { start, .. } => (start > 0).then(|| format!("bytes={start}-")),
        };
        let url = format!("{}/{}/resolve/{commit}/{path}", self.hub.endpoint, self.repo);
        let response = self.get(&url, range.as_deref())?;
        // A server may ignore the range and send everything.
        let skip = if response.status() == 206 { 0 } else { bytes.start };
        let mut reader = response.into_body().into_reader();
        io::copy(&mut reader.by_ref().take(skip), &mut io::sink()).map_err(|error| self.error(error))?;
        Ok(reader.take(bytes.end - bytes.start))
    }

    /// It leaves out a password in the endpoint.
    pub fn error(&self, cause: impl std::fmt::Display) -> Error {
        let endpoint = &self.hub.endpoint;
        let address = endpoint.split_once("://").map_or(endpoint.as_str(), |(_, address)| address);
        let message = match address.rsplit_once('@') {
            Some((credentials, _)) => cause.to_string().replace(&format!("{credentials}@"), "***@"),
            None => cause.to_string(),
        };
        failure(self.repo, message)
    }

    fn get(&self, url: &str, range: Option<&str>) -> Result<Response<Body>> {
        let endpoint = &self.hub.endpoint;
        if self.hub.offline {
            return Err(self.error("it must be fetched, but HF_HUB_OFFLINE is set"));
        }
        let response =
            self.http.get(url, range).map_err(|error| self.error(format!("cannot reach {endpoint}: {error}")))?;
        let gated = header(&response, "x-error-code") == Some("GatedRepo");
        let when = asked_wait(&response).map_or("later".into(), |wait| format!("in {} s", wait.as_secs()));
        Err(self.error(match response.status().as_u16() {
            200 | 206 => return Ok(response),
            _ if gated => format!("the model is gated: accept its terms at {endpoint}/{} and set HF_TOKEN", self.repo),
            status @ (401 | 403 | 404) => {
                format!("not found, or not open to you (HTTP {status}): check the name; if it is private, set HF_TOKEN")
            }
            _ => format!("{endpoint} answered {}; try again {when}", response.status()),
        }))
    }

    fn json<T: DeserializeOwned>(&self, response: Response<Body>) -> Result<T> {
        let bytes = response.into_body().read_to_vec().map_err(|error| self.error(error))?;
        serde_json::from_slice(&bytes).map_err(|error| self.error(format!("the hub's answer is malformed: {error}")))
    }
}
