//! Accepts connections until it is told to stop, and then lets them finish.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use hyper::StatusCode;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;

use super::routes::Routes;
use crate::failure::Failure;

const MOST_CONNECTIONS: usize = 1024;
const LARGEST_HEADERS: usize = 64 << 10;
/// Schemas are compiled by recursion, as deep as their references lead. Only the part that is used takes memory.
const STACK: usize = 256 << 20;
/// How often the flag that stops the server is looked at.
const POLL: Duration = Duration::from_millis(50);
/// How long the rest of a refused body is taken in.
const LINGER: Duration = Duration::from_secs(2);

pub fn listen(listener: std::net::TcpListener, routes: Routes, stop: &AtomicBool, drain: Duration) -> io::Result<()> {
    // The cores are the model's, so one thread serves all connections and two more read their requests.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(2)
        .thread_stack_size(STACK)
        .build()?;
    let routes = Arc::new(routes);
    listener.set_nonblocking(true)?;
    runtime.block_on(async {
        let listener = TcpListener::from_std(listener)?;
        // Each connection holds a receiver, and hears through it that the server stops.
        let connections = watch::Sender::new(());
        while !stop.load(SeqCst) {
            match timeout(POLL, listener.accept()).await {
                Ok(Ok((stream, _))) if connections.receiver_count() >= MOST_CONNECTIONS => turn_away(stream),
                Ok(Ok((stream, _))) => _ = tokio::spawn(converse(stream, routes.clone(), connections.subscribe())),
                // As when no file descriptor is left.
                Ok(Err(_)) => sleep(POLL).await,
                Err(_) => {}
            }
        }
        drop(listener);
        connections.send_replace(());
        if timeout(drain, connections.closed()).await.is_err() {
            log::warn!("requests were still in progress after {} s, and are cut off", drain.as_secs());
        }
        Ok(())
    })
}

async fn converse(mut stream: TcpStream, routes: Arc<Routes>, stopping: watch::Receiver<()>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let local = stream.local_addr()?.ip();
    let mut writer = TimeoutWriter::new(&mut stream);
    writer.set_timeout(Some(routes.client_timeout));
    let service = service_fn(|request| async { Ok::<_, Infallible>(routes.answer(request, local).await) });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(routes.client_timeout)
        .max_header_size(LARGEST_HEADERS)
        .max_buf_size(LARGEST_HEADERS)
        .serve_connection(TokioIo::new(Box::pin(writer)), service);
    until_closed(connection, stopping, http1::Connection::graceful_shutdown).await.map_err(io::Error::other)?;
    // Closing with bytes unread would reset the connection, and a client that is still sending would miss its refusal.
    stream.shutdown().await?;
    timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await?.map(drop)
}

/// Drives a connection to its end, and calls `wind_down` on it when the server stops.
async fn until_closed<C: Future>(
    connection: C,
    mut stopping: watch::Receiver<()>,
    wind_down: fn(Pin<&mut C>),
) -> C::Output {
    let mut connection = pin!(connection);
    let mut stop = pin!(stopping.changed());
    let mut has_stopped = false;
    poll_fn(|context| {
        if !has_stopped && stop.as_mut().poll(context).is_ready() {
            has_stopped = true;
            wind_down(connection.as_mut());
        }
        connection.as_mut().poll(context)
    })
    .await
}

fn turn_away(stream: TcpStream) {
    let status = StatusCode::SERVICE_UNAVAILABLE;
    let body = Failure::new(status, format!("the server is at its limit of {MOST_CONNECTIONS} connections"))
        .to_json()
        .to_string();
    let head = format!(
        "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-type: application/json\r\ncontent-length: {}",
        body.len()
    );
    let _ = stream
        .into_std()
        .and_then(|mut stream| io::Write::write(&mut stream, format!("{head}\r\n\r\n{body}").as_bytes()));
}
