//! A Prometheus exporter: a server that has only `/metrics`.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::socket::Socket;
use super::{MAX_CONNECTIONS, Sites, accept, protocol};
use crate::metrics;

/// Answers `/metrics` with what `text` gives, until the process ends. `host` is the name that
/// `listener` was bound by.
pub fn export(
    listener: std::net::TcpListener,
    host: &str,
    sites: Sites,
    text: fn() -> io::Result<String>,
) -> io::Result<()> {
    const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);
    let sites = sites.for_server(host, listener.local_addr()?.ip(), false);
    let page = async move |headers: HeaderMap| {
        sites
            .check(&headers)
            .map_err(|error| (error.status, error.message))?;
        match text() {
            Ok(text) => Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text)),
            Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
        }
    };
    let service = TowerToHyperService::new(Router::new().route("/metrics", get(page)));
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(async {
            let listener = TcpListener::from_std(listener)?;
            let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
            let protocol = protocol(CLIENT_TIMEOUT);
            loop {
                let (stream, slot) = accept(&listener, &slots).await;
                let connection = protocol.serve_connection(
                    TokioIo::new(Socket::new(stream, CLIENT_TIMEOUT)),
                    service.clone(),
                );
                tokio::spawn(async move { drop((connection.await, slot)) });
            }
        })
}
