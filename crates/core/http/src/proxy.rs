//! Chooses a proxy from the environment as curl does. ureq's own choice ignores the URL's scheme,
//! prefers `ALL_PROXY`, and goes direct if a value is malformed.

use std::net::IpAddr;

use ureq::Proxy;
use url::Url;

use crate::Error;

/// The proxy for `url`, with the name of the variable that gives it.
pub fn choose(
    url: &Url,
    environment: impl Fn(&str) -> Option<String>,
) -> Result<Option<(String, Proxy)>, Error> {
    let lookup = |name: &str| {
        for name in [name.to_string(), name.to_uppercase()] {
            if let Some(value) = environment(&name).filter(|value| !value.trim().is_empty()) {
                return Some((name, value));
            }
        }
        None
    };
    if lookup("no_proxy")
        .is_some_and(|(_, list)| list.split([',', ' ']).any(|entry| exempts(entry, url)))
    {
        return Ok(None);
    }
    let Some((name, value)) =
        lookup(&format!("{}_proxy", url.scheme())).or_else(|| lookup("all_proxy"))
    else {
        return Ok(None);
    };
    let proxy = Proxy::new(value.trim())
        .ok()
        .filter(|proxy| !proxy.uri().path().contains('@'));
    match proxy {
        Some(proxy) => Ok(Some((name, proxy))),
        None => Err(Error::Proxy(name)),
    }
}

/// Whether an entry of `no_proxy` covers `url`. An entry is `*`, a network, or a host with its
/// subdomains, and perhaps a port.
fn exempts(entry: &str, url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    let bare_host = host.trim_matches(['[', ']']);
    if let Some((network, bits)) = entry.split_once('/') {
        return is_in_network(bare_host, network, bits).unwrap_or(false);
    }
    let domain = entry.trim_start_matches(['*', '.']).to_ascii_lowercase();
    let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
    let is_within = |name: &&str| {
        name.strip_suffix(&domain)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    };
    entry == "*" || (!domain.is_empty() && [host, bare_host, &with_port].iter().any(is_within))
}

fn is_in_network(host: &str, network: &str, bits: &str) -> Option<bool> {
    let common_bits = match (host.parse().ok()?, network.parse().ok()?) {
        (IpAddr::V4(host), IpAddr::V4(network)) => {
            (host.to_bits() ^ network.to_bits()).leading_zeros()
        }
        (IpAddr::V6(host), IpAddr::V6(network)) => {
            (host.to_bits() ^ network.to_bits()).leading_zeros()
        }
        _ => return None,
    };
    Some(common_bits >= bits.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(url: &str, variables: &[(&str, &str)]) -> Option<String> {
        let environment = |name: &str| {
            variables
                .iter()
                .find(|pair| pair.0 == name)
                .map(|pair| pair.1.to_string())
        };
        choose(&Url::parse(url).unwrap(), environment)
            .unwrap()
            .map(|(name, _)| name)
    }

    #[test]
    fn the_scheme_chooses() {
        let variables = [
            ("HTTPS_PROXY", "a:1"),
            ("https_proxy", "http://b:1"),
            ("ALL_PROXY", "socks5://c"),
        ];
        assert_eq!(
            chosen("https://hub.example", &variables).unwrap(),
            "https_proxy"
        );
        assert_eq!(
            chosen("http://hub.example", &variables).unwrap(),
            "ALL_PROXY"
        );
        assert_eq!(chosen("http://hub.example", &variables[..2]), None);
    }

    #[test]
    fn no_proxy_takes_domains_ports_and_networks() {
        let variables = [
            ("all_proxy", "a:1"),
            ("NO_PROXY", "Corp.example, .lan,mirror:81,10.0.0.0/8,::1,"),
        ];
        for host in [
            "corp.example",
            "hub.corp.example",
            "a.lan",
            "mirror:81",
            "10.1.2.3",
            "[::1]:80",
        ] {
            assert_eq!(
                chosen(&format!("http://{host}"), &variables),
                None,
                "{host}"
            );
        }
        for host in ["notcorp.example", "mirror", "11.0.0.1"] {
            assert!(
                chosen(&format!("http://{host}"), &variables).is_some(),
                "{host}"
            );
        }
    }
}
