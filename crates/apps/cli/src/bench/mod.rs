//! The parts of `schwann bench`: what to try, how to time it, and how right it is.

pub mod accuracy;
pub mod language;
pub mod results;
pub mod sweep;
pub mod timing;
