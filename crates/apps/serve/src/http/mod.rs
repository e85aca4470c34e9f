//! Connections, and the routes behind them.

mod admission;
mod allow_list;
mod body;
mod exporter;
mod signals;
mod socket;

use std::sync::Arc;
use std::time::Duration;

use admission::Admission;
pub use allow_list::Sites;
use axum::extract::{self, DefaultBodyLimit};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Router, middleware};
pub use exporter::export;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use serde::Serialize;
pub use signals::Signals;
use socket::Socket;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{ApiError, ServerState, kserve, metrics, openai};

/// The most open connections; further clients wait in the system's backlog. This leaves some of the
/// usual 1,024 file descriptors.
pub const MAX_CONNECTIONS: usize = 1000;
const MAX_HEADER_BYTES: usize = 64 << 10;

/// How a handler asks for the [`ServerState`].
pub type StateExtractor = extract::State<Arc<ServerState>>;

pub fn json(value: &impl Serialize) -> Response {
    (
        [(CONTENT_TYPE, "application/json")],
        serde_json::to_vec(value).expect("it is plain data"),
    )
        .into_response()
}

/// Accepts connections until a signal comes, and then lets the open ones finish.
pub async fn serve(listener: TcpListener, state: Arc<ServerState>, mut signals: Signals) {
    let client_timeout = state.settings.client_timeout;
    let service = TowerToHyperService::new(routes(state));
    let protocol = protocol(client_timeout);
    let connections = GracefulShutdown::new();
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let (stream, slot) = tokio::select! {
            accepted = accept(&listener, &slots) => accepted,
            () = signals.next() => break,
        };
        let connection = protocol.serve_connection(
            TokioIo::new(Socket::new(stream, client_timeout)),
            service.clone(),
        );
        let connection = connections.watch(connection);
        tokio::spawn(async move {
            // A broken connection concerns only its client.
            let _ = connection.await;
            drop(slot);
        });
    }
    drop(listener);
    tokio::select! {
        () = connections.shutdown() => {}
        () = signals.next() => {}
    }
}

fn protocol(client_timeout: Duration) -> http1::Builder {
    let mut protocol = http1::Builder::new();
    protocol
        .timer(TokioTimer::new())
        .header_read_timeout(client_timeout)
        .max_header_size(MAX_HEADER_BYTES);
    protocol
}

/// The next connection, once one of the `slots` is free.
async fn accept(
    listener: &TcpListener,
    slots: &Arc<Semaphore>,
) -> (TcpStream, OwnedSemaphorePermit) {
    let slot = slots
        .clone()
        .acquire_owned()
        .await
        .expect("it is never closed");
    loop {
        // Without `nodelay`, each token of a stream could wait for the acknowledgement of the last.
        if let Ok((stream, _)) = listener.accept().await
            && stream.set_nodelay(true).is_ok()
        {
            return (stream, slot);
        }
        // The client has gone already, or descriptors have run out for the moment.
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub fn routes(state: Arc<ServerState>) -> Router {
    let text = |state: StateExtractor| async move {
        (
            [(CONTENT_TYPE, metrics::CONTENT_TYPE)],
            state.metrics.text(),
        )
    };
    let ready = get(|state: StateExtractor| async move { state.catalog()?.check() });
    Router::new()
        .merge(openai::routes())
        .merge(kserve::routes())
        .route("/metrics", get(text))
        .route(admission::LIVE, get(()))
        .route(admission::READY, ready.clone())
        .route(admission::HEALTH, ready)
        .fallback(|method, uri| async move { no_route(StatusCode::NOT_FOUND, &method, &uri) })
        .method_not_allowed_fallback(|method, uri| async move {
            no_route(StatusCode::METHOD_NOT_ALLOWED, &method, &uri)
        })
        .layer(DefaultBodyLimit::disable())
        .layer(middleware::from_fn_with_state(
            Arc::new(Admission::new(state.clone())),
            admission::middleware,
        ))
        .with_state(state)
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> ApiError {
    let message = format!(
        "there is no `{method} {}`; the OpenAI API is under /v1, and KServe under /v2",
        uri.path()
    );
    ApiError::new(status, message)
}
