//! Why a request gets no answer, in terms that both protocols can put into their own form.

use std::time::Duration;

use axum::Extension;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use schwann::ErrorKind;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The parameter that is at fault.
    pub param: Option<String>,
    /// What OpenAI calls this error.
    pub code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            param: None,
            code: None,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// An error in the parameter `name`. `problem` continues a sentence that starts with that name.
    pub fn parameter(name: &str, problem: impl AsRef<str>) -> Self {
        Self {
            param: Some(name.into()),
            ..Self::invalid(format!("`{name}` {}", problem.as_ref()))
        }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self {
            code: Some(code),
            ..self
        }
    }

    pub fn overloaded(cause: &str) -> Self {
        Self::new(
            StatusCode::TOO_MANY_REQUESTS,
            format!("{cause}; try again shortly"),
        )
        .with_code("rate_limit_exceeded")
    }

    pub fn loading() -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the server is still loading its models; try again shortly",
        )
    }

    pub fn timed_out(timeout: Duration) -> Self {
        let message =
            format!("the answer took longer than {timeout:?}; ask for less, or raise `--timeout`");
        Self::new(StatusCode::GATEWAY_TIMEOUT, message)
    }

    /// The error for a panic.
    pub fn bug() -> Self {
        Self::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "schwann has a bug; please report this request",
        )
    }
}

impl From<schwann::Error> for ApiError {
    fn from(error: schwann::Error) -> Self {
        match error.kind() {
            // LangChain looks for these words, and other clients for the code.
            ErrorKind::TooLong => Self::invalid(format!("prompt is too long: {error}"))
                .with_code("context_length_exceeded"),
            ErrorKind::Input | ErrorKind::Option => Self::invalid(error.to_string()),
            // The path is the operator's business, and the health routes need no key.
            ErrorKind::Overwritten => Self::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "a model's file was overwritten while it was served; restart the server, and replace such a file with `mv`",
            ),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        }
    }
}

/// The admission middleware writes the body, since it knows the protocol.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}
