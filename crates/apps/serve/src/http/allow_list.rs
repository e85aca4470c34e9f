//! Keeps the pages of other sites from using a server on loopback through their visitor's browser.
//!
//! A page may post to any address, and the browser then names it in `Origin`. It may also point its
//! own name at 127.0.0.1 in order to read the answers (DNS rebinding), and that name is then in
//! `Host`.

use std::net::IpAddr;

use axum::http::header::{HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};

use crate::ApiError;

const ANY: &str = "*";

/// The origins and host names that pass besides the local ones. `*` stands for all.
#[derive(Clone, Default)]
pub struct Sites {
    /// The allowed values of `Origin`, such as `https://chat.example.com`.
    pub origins: Vec<String>,
    /// The allowed values of `Host`, such as `api.example.com`, with any port.
    pub hosts: Vec<String>,
}

impl Sites {
    /// The list for a server that listens on `address` under the name `host`. Loopback is its only
    /// protection unless it `has_key` or is open to other machines anyway. Then a header is checked
    /// only if sites are listed for it.
    pub(crate) fn for_server(mut self, host: &str, address: IpAddr, has_key: bool) -> Self {
        for allowed in [&mut self.origins, &mut self.hosts] {
            if allowed.is_empty() && (has_key || !address.to_canonical().is_loopback()) {
                allowed.push(ANY.into());
            }
        }
        self.hosts.push(host.into());
        self
    }

    pub(crate) fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        for origin in headers.get_all(ORIGIN) {
            let origin = String::from_utf8_lossy(origin.as_bytes());
            let host = origin
                .split_once("://")
                .and_then(|(_, authority)| host_of(authority));
            if !is_listed(&self.origins, &origin) && !host.as_deref().is_some_and(is_local) {
                return Err(forbidden(
                    format!("pages of `{origin}` may not use this server"),
                    "--allow-origin",
                ));
            }
        }
        for authority in headers.get_all(HOST) {
            let authority = String::from_utf8_lossy(authority.as_bytes());
            let host = host_of(&authority).unwrap_or_default();
            if !is_listed(&self.hosts, &host) && !is_local(&host) {
                return Err(forbidden(
                    format!("this server does not answer as `{authority}`"),
                    "--allow-host",
                ));
            }
        }
        Ok(())
    }
}

/// The host of `authority` in lower case, without the port, the brackets of IPv6 or a final dot.
fn host_of(authority: &str) -> Option<String> {
    let authority: Authority = authority.parse().ok()?;
    Some(
        authority
            .host()
            .trim_start_matches('[')
            .trim_end_matches([']', '.'])
            .to_ascii_lowercase(),
    )
}

fn is_listed(allowed: &[String], name: &str) -> bool {
    allowed
        .iter()
        .any(|own| own == ANY || own.eq_ignore_ascii_case(name))
}

/// Whether `host` can only mean this machine, whatever a name server says.
fn is_local(host: &str) -> bool {
    match host.parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host == "localhost" || host.ends_with(".localhost"),
    }
}

fn forbidden(problem: String, option: &str) -> ApiError {
    ApiError::new(
        StatusCode::FORBIDDEN,
        format!("{problem}; if that is intended, start it with `{option}`"),
    )
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_server_for_other_machines_checks_only_what_is_listed() {
        let headers = |name| HeaderMap::from_iter([(name, "page.example".parse().unwrap())]);
        let listed = Sites {
            hosts: vec!["api.example".into()],
            ..Sites::default()
        };
        let sites = listed.for_server("0.0.0.0", Ipv4Addr::UNSPECIFIED.into(), false);
        assert!(sites.check(&headers(ORIGIN)).is_ok());
        assert!(sites.check(&headers(HOST)).is_err());
    }
}
