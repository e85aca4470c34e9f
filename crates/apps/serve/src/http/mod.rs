//! Connections, and the routes behind them.

mod body;
mod exporter;
mod gate;
mod signals;
mod sites;
mod socket;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{self, DefaultBodyLimit};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Router, middleware};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use serde::Serialize;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Failure, State, kserve, metrics, openai};
pub use exporter::export;
use gate::Gate;
pub use signals::Signals;
pub use sites::Sites;
use socket::Socket;

/// Further clients wait in the system's backlog. It leaves some of the usual 1,024 file
/// descriptors.
pub const MAX_CONNECTIONS: usize = 1000;
const MAX_HEADER_BYTES: usize = 64 << 10;

/// How a handler asks for the [`State`].
pub type Shared = extract::State<Arc<State>>;

pub fn json(value: &impl Serialize) -> Response {
    (
        [(CONTENT_TYPE, "application/json")],
        serde_json::to_vec(value).expect("it is plain data"),
    )
        .into_response()
}

pub async fn serve(listener: TcpListener, state: Arc<State>, mut signals: Signals) {
    let patience = state.settings.client_timeout;
    let service = TowerToHyperService::new(routes(state));
    let mut protocol = http1::Builder::new();
    protocol
        .timer(TokioTimer::new())
        .header_read_timeout(patience)
        .max_header_size(MAX_HEADER_BYTES);
    let connections = GracefulShutdown::new();
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let (stream, place) = tokio::select! {
            accepted = accept(&listener, &places) => accepted,
            () = signals.next() => break,
        };
        let connection =
            protocol.serve_connection(TokioIo::new(Socket::new(stream, patience)), service.clone());
        let connection = connections.watch(connection);
        tokio::spawn(async move {
            // A broken connection concerns only its client.
            let _ = connection.await;
            drop(place);
        });
    }
    drop(listener);
    tokio::select! {
        () = connections.shutdown() => {}
        () = signals.next() => {}
    }
}

async fn accept(
    listener: &TcpListener,
    places: &Arc<Semaphore>,
) -> (TcpStream, OwnedSemaphorePermit) {
    let place = places
        .clone()
        .acquire_owned()
        .await
        .expect("it is never closed");
    loop {
        // Otherwise each token of a stream could wait for the acknowledgement of the last.
        match listener
            .accept()
            .await
            .and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream))
        {
            Ok(stream) => return (stream, place),
            // The client has gone already, or descriptors have run out for the moment.
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

pub fn routes(state: Arc<State>) -> Router {
    let text = |state: Shared| async move {
        (
            [(CONTENT_TYPE, metrics::CONTENT_TYPE)],
            state.metrics.text(),
        )
    };
    let ready = get(|state: Shared| async move { state.catalog()?.check() });
    Router::new()
        .merge(openai::routes())
        .merge(kserve::routes())
        .route("/metrics", get(text))
        .route(gate::LIVE, get(()))
        .route(gate::READY, ready.clone())
        .route(gate::HEALTH, ready)
        .fallback(|method, uri| async move { no_route(StatusCode::NOT_FOUND, &method, &uri) })
        .method_not_allowed_fallback(|method, uri| async move {
            no_route(StatusCode::METHOD_NOT_ALLOWED, &method, &uri)
        })
        .layer(DefaultBodyLimit::disable())
        .layer(middleware::from_fn_with_state(
            Arc::new(Gate::new(state.clone())),
            gate::pass,
        ))
        .with_state(state)
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> Failure {
    let message = format!(
        "there is no `{method} {}`; the OpenAI API is under /v1, and KServe under /v2",
        uri.path()
    );
    Failure::new(status, message)
}
