//! Tests of the importer, on models that are built here and run by the reference evaluator.

mod control;
mod files;
mod functions;
mod graphs;
mod limits;
mod loops;
mod microsoft;
mod model;
mod operators;
#[path = "../../src/proto.rs"]
#[allow(
    dead_code,
    reason = "the tests write messages, and so need none of the methods that read them"
)]
mod proto;
mod resampling;
mod shapes;
