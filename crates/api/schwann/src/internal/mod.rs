//! What the command line, the server and the bindings need beyond the public interface. It may
//! change in any release.

mod footprint;

pub use footprint::Footprint;
