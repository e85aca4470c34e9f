//! Retries, and the error responses of AWS's services. No message quotes a request's URL, which
//! holds its signature.

use std::time::Duration;
use std::{io, thread};

use schwann_http::{Backoff, Response, is_transient_status};

// The timeouts are short, since the model can always be compiled instead.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
pub const READ_TIMEOUT: Duration = Duration::from_secs(20);
const RETRIES: Backoff = Backoff::new(3, Duration::from_secs(5));

/// Why one attempt failed.
pub enum Failure {
    /// Another attempt may succeed.
    Transient(io::Error),
    /// Retrying would not help.
    Permanent(io::Error),
}

impl From<schwann_http::Error> for Failure {
    fn from(error: schwann_http::Error) -> Self {
        let is_transient = error.is_transient() && !error.is_timeout();
        let error = io::Error::other(error);
        if is_transient {
            Self::Transient(error)
        } else {
            Self::Permanent(error)
        }
    }
}

/// Calls `attempt` until it succeeds, fails permanently, or has used up its retries.
pub fn retrying<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> io::Result<T> {
    let mut retries = RETRIES;
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Permanent(error)) => return Err(error),
            Err(Failure::Transient(error)) => thread::sleep(retries.next_delay(None).ok_or(error)?),
        }
    }
}

/// The failure for a response with an error status. `remedy` is appended to its message.
pub fn status_failure(mut response: Response, remedy: &str) -> Failure {
    let body = response.body_mut().read_to_string().unwrap_or_default();
    let code = element(&body, "Code");
    let shown_code = code
        .map(|code| format!(" ({})", code.escape_debug()))
        .unwrap_or_default();
    let error = io::Error::other(format!("HTTP {}{shown_code}{remedy}", response.status()));
    if is_transient_status(&response)
        || matches!(code, Some("RequestTimeout" | "IDPCommunicationError"))
    {
        Failure::Transient(error)
    } else {
        Failure::Permanent(error)
    }
}

pub fn read_text(mut response: Response) -> Result<String, Failure> {
    response
        .body_mut()
        .read_to_string()
        .map_err(|error| Failure::Transient(io::Error::other(error)))
}

/// The text of the first XML element of this name.
pub fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    Some(
        xml.split_once(&format!("<{name}>"))?
            .1
            .split_once('<')?
            .0
            .trim(),
    )
}
