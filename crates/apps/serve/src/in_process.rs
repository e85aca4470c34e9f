//! A server without a port, for fuzzing.

use std::sync::Arc;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use tokio::runtime::Runtime;

use crate::{Loader, NamedModel, ServerState, Settings, http};

/// Handles requests as a [`Server`](crate::Server) does once it has received their bytes.
pub struct InProcess {
    runtime: Runtime,
    routes: TowerToHyperService<Router>,
}

impl InProcess {
    /// A server that is ready to serve `models`.
    pub fn new(settings: Settings, models: Vec<NamedModel>) -> std::io::Result<Self> {
        let state = Arc::new(ServerState::new(settings));
        Loader(state.clone()).open(models);
        Ok(Self {
            runtime: crate::runtime()?,
            routes: TowerToHyperService::new(http::routes(state)),
        })
    }

    /// The status and the body of the response. None if HTTP does not allow the path or a header.
    pub fn post(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Option<(u16, Vec<u8>)> {
        let mut request = Request::post(path);
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        let request = request.body(Body::from(body.to_vec())).ok()?;
        self.runtime.block_on(async {
            let Ok(response) = self.routes.call(request).await;
            let status = response.status().as_u16();
            let body = to_bytes(response.into_body(), usize::MAX)
                .await
                .expect("a stream tells of errors as events");
            Some((status, body.into()))
        })
    }
}
