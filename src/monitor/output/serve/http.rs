//! The HTTP server. It reads no request's body, and bounds what any client can hold.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::task::JoinHandle;

use crate::monitor::output::metrics;

/// Clients must leave the sampler its descriptors, of the usual 1,024.
const MOST_CONNECTIONS: usize = 128;
/// For a whole exchange. Prometheus gives up on a scrape after 10 s unless told otherwise.
const DEADLINE: Duration = Duration::from_secs(60);
const LARGEST_REQUEST: usize = 16 << 10;
const AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(50);
const PLAIN: &str = "text/plain; charset=utf-8";

pub async fn serve(
    listener: std::net::TcpListener,
    page: impl Fn() -> Bytes + Clone + Send + 'static,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let mut open: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let accepted = listener.accept().await;
        open.retain(|connection| !connection.is_finished());
        // Refusing the newest would let idle connections shut Prometheus out, so the oldest goes.
        if (open.len() >= MOST_CONNECTIONS || accepted.is_err())
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let Ok((stream, _)) = accepted else {
            tokio::time::sleep(AFTER_FAILED_ACCEPT).await;
            continue;
        };
        let page = page.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(answer(request.method(), request.uri().path(), &page)))
        });
        let exchange = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(LARGEST_REQUEST)
            .serve_connection(TokioIo::new(stream), service);
        // A client's failure is the client's to report.
        open.push_back(tokio::spawn(async { drop(tokio::time::timeout(DEADLINE, exchange).await) }));
        // In a flood, each connection gets its turn before it becomes the oldest.
        tokio::task::yield_now().await;
    }
}

fn answer(method: &Method, path: &str, page: impl Fn() -> Bytes) -> Response<Full<Bytes>> {
    let (status, kind, body) = match path {
        _ if ![Method::GET, Method::HEAD].contains(method) => {
            (StatusCode::METHOD_NOT_ALLOWED, PLAIN, "This exporter is read-only.\n".into())
        }
        "/metrics" => (StatusCode::OK, metrics::CONTENT_TYPE, page()),
        "/" => (StatusCode::OK, PLAIN, "vramscope's metrics are at /metrics.\n".into()),
        _ => (StatusCode::NOT_FOUND, PLAIN, "Not found. The metrics are at /metrics.\n".into()),
    };
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}
