//! Answers one HTTP request.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
use particle_engine::Size;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::events::{Events, worker_gone};
use crate::api::{self, Context, Fields, Replier};
use crate::failure::{Failure, Outcome};
use crate::metrics::SharedMetrics;
use crate::options::Access;
use crate::quota::{Quota, Share};
use crate::work::Job;

const LARGEST_BODY: usize = 4 << 20;
/// Over all requests: the bodies that are being read, and the prompts that wait or run.
const BODY_BYTES: usize = 64 << 20;
const QUEUED_TOKENS: usize = 4 << 20;

type Response = hyper::Response<Either<Full<Bytes>, Events>>;

pub struct Routes {
    context: Arc<Context>,
    access: Access,
    worker: Sender<Vec<Job>>,
    metrics: SharedMetrics,
    pub(super) client_timeout: Duration,
    bodies: Quota,
    choices: Quota,
    tokens: Quota,
    /// Schemas are compiled one at a time, so that a thread is always left for other requests.
    compiler: Arc<Mutex<()>>,
}

impl Routes {
    pub fn new(
        context: Context,
        access: Access,
        worker: Sender<Vec<Job>>,
        metrics: SharedMetrics,
        max_queue: usize,
        client_timeout: Duration,
    ) -> Routes {
        Routes {
            context: Arc::new(context),
            access,
            worker,
            metrics,
            client_timeout,
            bodies: Quota::new(BODY_BYTES, "bytes of bodies being read"),
            choices: Quota::new(max_queue, "choices in the queue"),
            tokens: Quota::new(QUEUED_TOKENS, "prompt tokens in the queue"),
            compiler: Arc::default(),
        }
    }

    /// `local` is the address that the connection came to.
    pub(super) async fn answer(&self, request: Request<Incoming>, local: IpAddr) -> Response {
        let response = match self.access.check_source(request.headers(), local) {
            Err(failure) => refusal(&failure),
            Ok(()) => {
                let origin = request.headers().get(header::ORIGIN).cloned();
                let mut response = self.route(request).await.unwrap_or_else(|failure| refusal(&failure));
                response.headers_mut().extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
                response
            }
        };
        *self.metrics.lock().responses.entry(response.status().as_u16()).or_default() += 1;
        response
    }

    async fn route(&self, request: Request<Incoming>) -> Outcome<Response> {
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        if head.method == Method::OPTIONS {
            let mut response = whole("text/plain", Vec::new());
            let asked = head.headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
            response.headers_mut().extend(asked.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
            return Ok(response);
        }
        if path != "/health" {
            self.access.check_key(&head.headers)?;
        }
        let context = &self.context;
        let only = |method: Method| match head.method == method {
            true => Ok(()),
            false => Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, format!("this path takes only {method}"))),
        };
        if ["/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"].contains(&path) {
            only(Method::POST)?;
        }
        let value = match path {
            "/v1/chat/completions" => return self.generate(self.read(body, api::chat).await?).await,
            "/v1/completions" => return self.generate(self.read(body, api::completion).await?).await,
            "/tokenize" => return self.read(body, api::tokenize).await.map(|value| json(&value)),
            "/detokenize" => return self.read(body, api::detokenize).await.map(|value| json(&value)),
            "/metrics" => {
                let text = self.metrics.lock().to_string();
                return only(Method::GET).map(|()| whole("text/plain; version=0.0.4; charset=utf-8", text.into()));
            }
            "/health" => json!({"status": "ok"}),
            "/tokenizer_info" => api::tokenizer_info(&context.served),
            "/v1/models" => json!({"object": "list", "data": [context.model()]}),
            _ if path.strip_prefix("/v1/models/") == Some(&context.served.name) => context.model(),
            _ => return Err(Failure::new(StatusCode::NOT_FOUND, "there is no such path")),
        };
        only(Method::GET).map(|()| json(&value))
    }

    /// Receives a body, and has another thread interpret it, since tokenizing and compiling a schema take time.
    async fn read<T: Send + 'static>(
        &self,
        body: Incoming,
        interpret: fn(Fields, &Context) -> Outcome<T>,
    ) -> Outcome<T> {
        let too_slow = format!("the body did not arrive within {} s", self.client_timeout.as_secs_f64());
        let received = tokio::time::timeout(self.client_timeout, self.receive(body)).await;
        let (bytes, share) = received.map_err(|_| Failure::new(StatusCode::REQUEST_TIMEOUT, too_slow))??;
        let context = self.context.clone();
        let work = move || match Fields::parse(&bytes)? {
            fields if api::may_need_grammar(&fields) => Ok(Err((bytes, share))),
            fields => interpret(fields, &context).map(Ok),
        };
        let (bytes, share) = match spawn_blocking(work).await.map_err(Failure::internal)?? {
            Ok(request) => return Ok(request),
            Err(postponed) => postponed,
        };
        // It waits as bytes, which take much less memory than values.
        let turn = self.compiler.clone().lock_owned().await;
        let context = self.context.clone();
        let work = move || {
            let _held = (turn, share);
            interpret(Fields::parse(&bytes)?, &context)
        };
        spawn_blocking(work).await.map_err(Failure::internal)?
    }

    async fn receive(&self, mut body: Incoming) -> Outcome<(Vec<u8>, Share)> {
        let mut bytes = Vec::new();
        let mut share = self.bodies.take(0)?;
        loop {
            // The hint is what is left of a stated length.
            if body.size_hint().lower().saturating_add(bytes.len() as u64) > LARGEST_BODY as u64 {
                let cause = format!("the body is larger than the limit of {}", Size(LARGEST_BODY as u64));
                return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, cause));
            }
            let Some(frame) = body.frame().await else { return Ok((bytes, share)) };
            let frame = frame.map_err(|cause| Failure::new(StatusCode::BAD_REQUEST, cause))?;
            let data = frame.into_data().unwrap_or_default();
            share.merge(self.bodies.take(data.len())?);
            bytes.extend_from_slice(&data);
        }
    }

    async fn generate(&self, request: api::Request) -> Outcome<Response> {
        let mut choices = self.choices.take(request.orders.len())?;
        let mut tokens = self.tokens.take(request.orders.iter().map(|order| order.prompt.len()).sum())?;
        let mut replier = Replier::new(&request, self.context.served.clone());
        let (client, mut events) = tokio::sync::mpsc::unbounded_channel();
        let jobs = request.orders.into_iter().enumerate().map(move |(index, order)| {
            let shares = choices.split(1).into_iter().chain(tokens.split(order.prompt.len())).collect();
            Job::new(order, index, client.clone(), shares)
        });
        self.worker.send(jobs.collect()).map_err(|_| worker_gone())?;
        if request.stream {
            let mut response = typed("text/event-stream", Either::Right(Events::new(events, replier)));
            response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
            return Ok(response);
        }
        while !replier.is_complete() {
            let (index, event) = events.recv().await.ok_or_else(worker_gone)?;
            replier.add(index, event)?;
        }
        Ok(whole("application/json", replier.whole()))
    }
}

fn typed(content_type: &'static str, body: Either<Full<Bytes>, Events>) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn whole(content_type: &'static str, body: Vec<u8>) -> Response {
    typed(content_type, Either::Left(body.into()))
}

fn json(value: &Value) -> Response {
    whole("application/json", value.to_string().into())
}

fn refusal(failure: &Failure) -> Response {
    let mut response = json(&failure.to_json());
    *response.status_mut() = failure.status;
    let advice = match failure.status {
        StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
        StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
        _ => None,
    };
    response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
