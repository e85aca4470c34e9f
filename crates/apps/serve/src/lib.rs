//! Serves models over HTTP, by the OpenAI API and by KServe v2.
//!
//! One thread moves all bytes. Whatever takes time in proportion to a request, such as parsing and
//! tokenizing, runs on threads beside it. When a client leaves, the future of its request is
//! dropped, and that stops the work.

mod batching;
mod budget;
mod catalog;
mod failure;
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

use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};

use budget::Budgets;
use catalog::Catalog;
pub use catalog::{Engine, Offer};
use failure::Failure;
use http::{MAX_CONNECTIONS, Signals};
pub use http::{Sites, export};
pub use in_process::InProcess;
use metrics::Metrics;

/// Who may ask, for how much, and how long it may take.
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
    /// For a whole answer.
    pub timeout: Duration,
    /// For a client to send its headers, to send its body, and to read on.
    pub client_timeout: Duration,
}

/// A server that has its port.
pub struct Server {
    runtime: Runtime,
    listener: TcpListener,
    signals: Signals,
    state: Arc<State>,
}

/// Gives a running server its models. Until then it is alive and not ready.
pub struct Opening(Arc<State>);

/// What all requests share.
struct State {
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
        let state = Arc::new(State::new(settings));
        Ok(Self {
            runtime,
            listener,
            signals,
            state,
        })
    }

    /// Where it listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves until a signal comes, and then until all accepted requests are answered or a second
    /// signal comes. `load` runs on another thread meanwhile, and ends the server if it fails.
    pub fn run<E: Send + 'static>(
        self,
        load: impl FnOnce(Opening) -> Result<(), E> + Send + 'static,
    ) -> Result<(), E> {
        let Self {
            runtime,
            listener,
            signals,
            state,
        } = self;
        let opening = Opening(state.clone());
        let outcome = runtime.block_on(async {
            let serving = http::serve(listener, state, signals);
            tokio::select! {
                () = serving => Ok(()),
                Err(error) = blocking(move || load(opening)) => Err(error),
            }
        });
        // What still runs has nobody to answer.
        runtime.shutdown_background();
        outcome
    }
}

impl Opening {
    /// Makes the server ready. No two offers may share a name.
    pub fn open(self, offers: Vec<Offer>) {
        let State {
            settings,
            metrics,
            catalog,
        } = &*self.0;
        let budgets = Arc::new(Budgets::new(settings.max_pixels));
        catalog.get_or_init(|| Catalog::new(offers, settings.max_queue, &budgets, metrics));
    }
}

impl State {
    fn new(settings: Settings) -> Self {
        Self {
            settings,
            metrics: Metrics::new(),
            catalog: OnceLock::new(),
        }
    }

    fn catalog(&self) -> Result<&Catalog, Failure> {
        self.catalog.get().ok_or_else(Failure::loading)
    }
}

fn runtime() -> io::Result<Runtime> {
    // A generation has a thread to itself, and none may wait for one.
    Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4 * MAX_CONNECTIONS)
        .build()
}

/// Runs `work` off the thread that moves the bytes. A panic comes back as one.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
