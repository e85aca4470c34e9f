//! What Prometheus scrapes. No label comes from a request, so their number is bounded.

use std::time::Duration;

use axum::http::StatusCode;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labelled<const LABELS: usize, M> = Family<[(&'static str, String); LABELS], M>;

pub struct Metrics {
    registry: Registry,
    requests: Labelled<2, Counter>,
    seconds: Labelled<1, Histogram>,
    in_progress: Labelled<1, Gauge>,
    input_tokens: Labelled<1, Counter>,
    output_tokens: Labelled<1, Counter>,
    draft_tokens: Labelled<1, Counter>,
    accepted_draft_tokens: Labelled<1, Counter>,
    batch_requests: Labelled<1, Histogram>,
}

/// The metrics of one model.
pub struct ModelMetrics {
    pub in_progress: Gauge,
    pub input_tokens: Counter,
    pub output_tokens: Counter,
    pub draft_tokens: Counter,
    pub accepted_draft_tokens: Counter,
    pub batch_requests: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let seconds =
            Labelled::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 20)));
        let sizes =
            Labelled::new_with_constructor(|| Histogram::new(exponential_buckets(1.0, 2.0, 8)));
        let mut registry = Registry::with_prefix("schwann");
        let all = &mut registry;
        Self {
            requests: add(
                all,
                "requests",
                "Requests by the status of their answer",
                Family::default(),
            ),
            seconds: add(
                all,
                "request_duration_seconds",
                "The time until an answer begins",
                seconds,
            ),
            in_progress: add(
                all,
                "requests_in_progress",
                "Requests that wait or run",
                Family::default(),
            ),
            input_tokens: add(
                all,
                "input_tokens",
                "Tokens in accepted prompts and texts",
                Family::default(),
            ),
            output_tokens: add(all, "output_tokens", "Tokens generated", Family::default()),
            draft_tokens: add(
                all,
                "draft_tokens",
                "Draft tokens that speculative decoding verified",
                Family::default(),
            ),
            accepted_draft_tokens: add(
                all,
                "accepted_draft_tokens",
                "Draft tokens that were right",
                Family::default(),
            ),
            batch_requests: add(
                all,
                "batch_requests",
                "For each request but a generation, the requests in its batch",
                sizes,
            ),
            registry,
        }
    }

    pub fn of_model(&self, name: &str) -> ModelMetrics {
        let labels = [("model", name.into())];
        ModelMetrics {
            in_progress: self.in_progress.get_or_create_owned(&labels),
            input_tokens: self.input_tokens.get_or_create_owned(&labels),
            output_tokens: self.output_tokens.get_or_create_owned(&labels),
            draft_tokens: self.draft_tokens.get_or_create_owned(&labels),
            accepted_draft_tokens: self.accepted_draft_tokens.get_or_create_owned(&labels),
            batch_requests: self.batch_requests.get_or_create_owned(&labels),
        }
    }

    /// `route` is one of the server's own patterns.
    pub fn record(&self, route: &str, status: StatusCode, time: Duration) {
        self.requests
            .get_or_create(&[("route", route.into()), ("status", status.as_str().into())])
            .inc();
        self.seconds
            .get_or_create(&[("route", route.into())])
            .observe(time.as_secs_f64());
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }
}
