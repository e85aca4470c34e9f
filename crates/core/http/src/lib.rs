//! The HTTP client that the hub and the S3 cache share: certificates, proxies, redirects and
//! retries.
//!
//! No error of this crate holds a URL's password, path or query. Quote a URL that the user gave
//! only through [`redact`].
#![forbid(unsafe_code)]

mod proxy;
mod retry;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
pub use retry::{Backoff, is_transient_status, retry_after};
pub use ureq::http::Method;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, AsSendBody, Proxy};
pub use url::Url;

/// A response with any status code.
pub type Response = ureq::http::Response<ureq::Body>;

const MAX_REDIRECTS: usize = 10;

/// Why a request got no response.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A proxy variable cannot be used. Bypassing the proxy would be worse than failing.
    #[error(
        "{0} is no valid proxy; give http://HOST:PORT or socks5h://HOST:PORT, with any password percent-encoded"
    )]
    Proxy(String),
    /// The server redirects too often, or to something that is not an HTTP URL.
    #[error("it redirects in a circle, or to a malformed address")]
    Redirect,
    /// The URL or a header is not valid in HTTP.
    #[error("the address or a token has characters that HTTP does not allow")]
    Malformed,
    /// The connection failed.
    #[error("{error}{}", proxy.as_ref().map(|name| format!(", through the proxy in {name}")).unwrap_or_default())]
    Transport {
        /// What went wrong.
        error: ureq::Error,
        /// The variable that names the proxy, if one was used.
        proxy: Option<String>,
    },
}

impl Error {
    /// Whether the same request may succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            // That is how rustls reports a certificate that it does not trust.
            Self::Transport {
                error: ureq::Error::Io(error),
                ..
            } => error.kind() != io::ErrorKind::InvalidData,
            Self::Transport { error, .. } => {
                !matches!(error, ureq::Error::Tls(_) | ureq::Error::Rustls(_))
            }
            _ => false,
        }
    }

    /// Whether the server stayed silent for too long.
    pub fn is_timeout(&self) -> bool {
        matches!(
            self,
            Self::Transport {
                error: ureq::Error::Timeout(_),
                ..
            }
        )
    }
}

/// A request, and the rules for sending it.
#[derive(Clone)]
pub struct Request<'a> {
    /// The HTTP method.
    pub method: Method,
    /// Any user name and password in it are sent as basic authentication, unless there is an
    /// `authorization`.
    pub url: Url,
    /// The value of the `Authorization` header. A redirect keeps it only within the same origin or
    /// for a `trusted` one.
    pub authorization: Option<&'a str>,
    /// Further origins that may see the `authorization`, such as `https://example.org`.
    pub trusted: &'a [&'a str],
    /// Other headers.
    pub headers: Vec<(&'static str, String)>,
    /// The body, which is sent only with `POST` and `PUT`.
    pub body: &'a [u8],
    /// Whether the request bypasses any proxy.
    pub is_direct: bool,
    /// The longest that the server may be silent.
    pub read_timeout: Duration,
}

impl Request<'_> {
    /// A request without headers or body.
    pub fn new(method: Method, url: Url, read_timeout: Duration) -> Self {
        Self {
            method,
            url,
            authorization: None,
            trusted: &[],
            headers: Vec::new(),
            body: &[],
            is_direct: false,
            read_timeout,
        }
    }

    fn authorization_for(&self, url: &Url) -> Option<String> {
        let is_upgrade =
            url.scheme() == "https" && url.host() == self.url.host() && url.port().is_none();
        let is_same_server =
            url.origin() == self.url.origin() || (is_upgrade && self.url.port().is_none());
        let is_trusted = self
            .trusted
            .contains(&url.origin().ascii_serialization().as_str());
        match self.authorization {
            Some(value) if is_same_server || is_trusted => Some(value.into()),
            _ => basic_authorization(if is_same_server { &self.url } else { url }),
        }
    }
}

/// A pool of connections. It trusts the system's certificates.
pub struct Client(Agent);

impl Client {
    /// A client that gives up on a connection that takes longer than `connect_timeout` to open.
    pub fn new(connect_timeout: Duration) -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots: Vec<_> = roots
            .iter()
            .map(|root| Certificate::from_der(root).to_owned())
            .collect();
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but aws-lc takes minutes to build"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&roots))
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("schwann/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // The proxy and the credentials are chosen anew for each hop.
            .max_redirects(0)
            .timeout_resolve(Some(connect_timeout))
            .timeout_connect(Some(connect_timeout));
        Self(config.build().new_agent())
    }

    /// Sends `request`, and follows each redirect for which `follows` returns true.
    pub fn send(
        &self,
        request: &Request,
        follows: impl Fn(&Response) -> bool,
    ) -> Result<Response, Error> {
        let mut url = request.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send_to(&url, request)?;
            match header(&response, "location") {
                Some(location) if response.status().is_redirection() && follows(&response) => {
                    url = url
                        .join(location)
                        .ok()
                        .filter(is_http)
                        .ok_or(Error::Redirect)?;
                }
                _ => return Ok(response),
            }
        }
        Err(Error::Redirect)
    }

    fn send_to(&self, url: &Url, request: &Request) -> Result<Response, Error> {
        let chosen = if request.is_direct {
            None
        } else {
            proxy::choose(url, |name| std::env::var(name).ok())?
        };
        let (variable, proxy) = chosen.unzip();

        let address = format!(
            "{}{}",
            url.origin().ascii_serialization(),
            &url[url::Position::BeforePath..]
        );
        let mut builder = ureq::http::Request::builder()
            .method(&request.method)
            .uri(address);
        if let Some(value) = request.authorization_for(url) {
            builder = builder.header("authorization", value);
        }
        for (name, value) in &request.headers {
            builder = builder.header(*name, value);
        }
        let outcome = if matches!(request.method, Method::POST | Method::PUT) {
            self.run(builder.body(request.body), proxy, request.read_timeout)
        } else {
            self.run(builder.body(()), proxy, request.read_timeout)
        };
        outcome.map_err(|error| match error {
            // The messages of these errors quote the URL.
            ureq::Error::BadUri(_) | ureq::Error::Http(_) => Error::Malformed,
            error => Error::Transport {
                error,
                proxy: variable,
            },
        })
    }

    fn run(
        &self,
        request: ureq::http::Result<ureq::http::Request<impl AsSendBody>>,
        proxy: Option<Proxy>,
        timeout: Duration,
    ) -> Result<Response, ureq::Error> {
        let configured = self.0.configure_request(request?).proxy(proxy);
        self.0.run(
            configured
                .timeout_per_read(Some(timeout))
                .timeout_per_write(Some(timeout))
                .build(),
        )
    }
}

/// The value of a header, if it is there and is text.
pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Parses the `http` or `https` URL of a server.
pub fn parse_endpoint(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok().filter(is_http)?;
    // An unescaped `/`, `?` or `#` in a password turns the user name into the host, which
    // would then be sent the rest of the password.
    (!url[url::Position::BeforePath..].contains('@')).then_some(url)
}

/// `url` without its user name, password and query. It need not be well-formed, since a malformed
/// one is quoted too.
pub fn redact(url: &str) -> String {
    let (scheme, rest) = url.split_at(url.find("://").map_or(0, |start| start + "://".len()));
    let query = rest.find(['?', '#']).unwrap_or(rest.len());
    let host = rest.rfind('@').map_or(0, |at| at + 1);
    // With an `@` after a `?`, either side may be the secret.
    format!("{scheme}{}", rest.get(host..query).unwrap_or("..."))
}

fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

fn basic_authorization(url: &Url) -> Option<String> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    Some(format!(
        "Basic {}",
        BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<u8>>())
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redacted_url_holds_no_secret() {
        let cases = [
            ("https://hub.example/mirror", "https://hub.example/mirror"),
            (
                "https://me:SECRET@hub.example:8/a",
                "https://hub.example:8/a",
            ),
            ("https://me:a@SECRET/b c@hub.example", "https://hub.example"),
            ("me:SECRET@hub.example", "hub.example"),
            (
                "https://hub.example/file?signature=SECRET",
                "https://hub.example/file",
            ),
            ("https://me:SECRET#1@hub.example", "https://..."),
            (
                "https://hub.example/file?user=a@b&signature=SECRET",
                "https://...",
            ),
        ];
        for (url, shown) in cases {
            assert_eq!(redact(url), shown);
        }
    }

    #[test]
    fn credentials_stay_with_their_server() {
        let url = |text| Url::parse(text).unwrap();
        let mut request = Request::new(
            Method::GET,
            url("http://me:p%40ss@mirror.example/a"),
            Duration::ZERO,
        );
        request.trusted = &["https://hub.example"];
        let basic = Some(format!("Basic {}", BASE64_STANDARD.encode("me:p@ss")));
        assert_eq!(
            request.authorization_for(&url("https://mirror.example/b")),
            basic
        );
        assert_eq!(
            request.authorization_for(&url("https://hub.example/b")),
            None
        );

        request.authorization = Some("Bearer 1");
        for allowed in [
            "http://mirror.example/b",
            "https://mirror.example/b",
            "https://hub.example/b",
        ] {
            assert_eq!(
                request.authorization_for(&url(allowed)).as_deref(),
                Some("Bearer 1"),
                "{allowed}"
            );
        }
        for other in [
            "http://mirror.example:81/b",
            "http://hub.example/b",
            "https://storage.example/b",
        ] {
            assert_eq!(request.authorization_for(&url(other)), None, "{other}");
        }
    }
}
