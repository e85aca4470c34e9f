//! Retries, and errors as AWS's services give them. No message quotes a request's address, which
//! holds its signature.

use std::time::Duration;
use std::{io, thread};

use schwann_http::{Backoff, Response, is_transient_status};

/// These are short, since compiling is always possible instead.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
pub const READ_TIMEOUT: Duration = Duration::from_secs(20);
const RETRIES: Backoff = Backoff::new(3, Duration::from_secs(5));

/// Why one attempt failed.
pub enum Failure {
    /// Another may succeed.
    Transient(io::Error),
    Final(io::Error),
}

impl From<schwann_http::Error> for Failure {
    fn from(error: schwann_http::Error) -> Self {
        let is_transient = error.is_transient() && !error.is_timeout();
        let error = io::Error::other(error);
        if is_transient {
            Self::Transient(error)
        } else {
            Self::Final(error)
        }
    }
}

pub fn retrying<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> io::Result<T> {
    let mut retries = RETRIES;
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Final(error)) => return Err(error),
            Err(Failure::Transient(error)) => thread::sleep(retries.next_delay(None).ok_or(error)?),
        }
    }
}

/// The failure that a response with an error's status stands for.
pub fn refusal(mut response: Response, remedy: &str) -> Failure {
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
        Failure::Final(error)
    }
}

pub fn text(mut response: Response) -> Result<String, Failure> {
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
