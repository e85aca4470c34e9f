//! Serves models over HTTP, by the OpenAI API and by KServe v2.
//!
//! One thread does all network I/O. Whatever takes time in proportion to a request, such as parsing
//! and tokenizing, runs on threads beside it. When a client leaves, the future of its request is
//! dropped, and that stops the work.

mod batching;
mod budget;
mod catalog;
mod error;
mod http;
mod in_process;
mod json;
mod kserve;
mod metrics;
mod openai;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use budget::Budgets;
use catalog::Catalog;
pub use catalog::{Engine, NamedModel};
use error::ApiError;
use http::{MAX_CONNECTIONS, Signals};
pub use http::{Sites, export};
pub use in_process::InProcess;
use metrics::Metrics;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};

/// The server's access rules, size limits and timeouts.
pub struct Settings {
    /// The bearer token that all requests but those for health must bring.
    pub api_key: Option<String>,
    /// The web pages that may send requests, and the names that the server may be called by.
    pub sites: Sites,
    /// The most bytes in the body of a request.
    pub max_body: usize,
    /// The most pixels in an image, and in the large images that are being decoded at once.
    pub max_pixels: u32,
    /// The most requests that one model has waiting or running.
    pub max_queue: usize,
    /// The time allowed for a whole response.
    pub timeout: Duration,
    /// The time that a client has to send its headers, to send its body, and for each read of the
    /// response.
    pub client_timeout: Duration,
}

/// A server that has bound its port.
pub struct Server {
    runtime: Runtime,
    listener: TcpListener,
    signals: Signals,
    state: Arc<ServerState>,
}

/// Gives a running server its models. Until then it is alive and not ready.
pub struct Loader(Arc<ServerState>);

/// What all requests share.
struct ServerState {
    settings: Settings,
    metrics: Metrics,
    catalog: OnceLock<Catalog>,
}

impl Server {
    /// Takes the port, and takes over SIGTERM and Ctrl-C for the rest of the process.
    pub fn bind(host: &str, port: u16, mut settings: Settings) -> io::Result<Self> {
        schwann::system::limit_malloc_arenas();
        let runtime = runtime()?;
        let (listener, signals) = runtime.block_on(async {
            io::Result::Ok((TcpListener::bind((host, port)).await?, Signals::new()?))
        })?;
        settings.sites = settings.sites.for_server(
            host,
            listener.local_addr()?.ip(),
            settings.api_key.is_some(),
        );
        let state = Arc::new(ServerState::new(settings));
        Ok(Self {
            runtime,
            listener,
            signals,
            state,
        })
    }

    /// The address that the server listens on.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves until a signal comes, and then until all accepted requests are answered or a second
    /// signal comes. `load` runs on another thread meanwhile, and ends the server if it fails.
    pub fn run<E: Send + 'static>(
        self,
        load: impl FnOnce(Loader) -> Result<(), E> + Send + 'static,
    ) -> Result<(), E> {
        let Self {
            runtime,
            listener,
            signals,
            state,
        } = self;
        let loader = Loader(state.clone());
        let outcome = runtime.block_on(async {
            let serving = http::serve(listener, state, signals);
            tokio::select! {
                () = serving => Ok(()),
                Err(error) = blocking(move || load(loader)) => Err(error),
            }
        });
        // What still runs has nobody to answer.
        runtime.shutdown_background();
        outcome
    }
}

impl Loader {
    /// Makes the server ready. No two models may share a name.
    pub fn open(self, models: Vec<NamedModel>) {
        let ServerState {
            settings,
            metrics,
            catalog,
        } = &*self.0;
        let budgets = Arc::new(Budgets::new(settings.max_pixels));
        catalog.get_or_init(|| Catalog::new(models, settings.max_queue, &budgets, metrics));
    }
}

impl ServerState {
    fn new(settings: Settings) -> Self {
        Self {
            settings,
            metrics: Metrics::new(),
            catalog: OnceLock::new(),
        }
    }

    fn catalog(&self) -> Result<&Catalog, ApiError> {
        self.catalog.get().ok_or_else(ApiError::loading)
    }
}

fn runtime() -> io::Result<Runtime> {
    // A generation has a thread to itself, and none may wait for one.
    Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4 * MAX_CONNECTIONS)
        .build()
}

/// Runs `work` off the I/O thread. A panic in it is resumed here.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
