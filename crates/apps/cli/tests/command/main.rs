//! Runs the `schwann` binary as a user would. What needs NumPy or a purpose-built model is in the
//! top-level `tests/`.

mod answers;
mod compile;
mod documents;
mod reports;
mod run;
mod shell;
mod tasks;
mod usage;
