//! The keys for a bucket, from the sources that AWS's own clients use.

use std::time::Duration;
use std::{fs, io};

use jiff::Timestamp;
use rusty_s3::Credentials;
use rusty_s3::credentials::Ec2SecurityCredentialsMetadataResponse as RoleResponse;
use schwann_http::{Client, Method, Request, Url, parse_endpoint};
use url::{Host, form_urlencoded};

use super::transport::{self, READ_TIMEOUT, element};
use crate::cache::variable;

/// Keys that expire within this time are renewed, since each part of an upload has to begin with
/// valid ones.
const RENEWAL_MARGIN: Duration = Duration::from_secs(120);
/// Where ECS serves a container's keys.
const ECS_AGENT: &str = "http://169.254.170.2";
/// The addresses of the credential agents of ECS and EKS.
const AGENT_HOSTS: [&str; 3] = ["169.254.170.2", "169.254.170.23", "[fd00:ec2::23]"];

/// The access keys that requests are signed with, and when they expire.
#[derive(Clone)]
pub struct Keys {
    /// Without them, requests are anonymous.
    pub credentials: Option<Credentials>,
    expires: Option<Timestamp>,
}

impl Keys {
    pub fn are_fresh(&self) -> bool {
        self.expires.is_none_or(|time| {
            time.as_second() > Timestamp::now().as_second() + RENEWAL_MARGIN.as_secs() as i64
        })
    }

    /// Takes keys from the first source that is configured: environment variables, a web identity,
    /// or the container's agent. EC2's instance metadata service comes last, and only on request.
    pub fn find(client: &Client, region: &str) -> io::Result<Self> {
        let from = |source: &str, keys: io::Result<Self>| {
            keys.map_err(|error| io::Error::other(format!("{source} gave no keys: {error}")))
        };
        if let Some((key, secret)) =
            variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY"))
        {
            let credentials = match variable("AWS_SESSION_TOKEN") {
                Some(token) => Credentials::new_with_token(key, secret, token),
                None => Credentials::new(key, secret),
            };
            return Ok(Self {
                credentials: Some(credentials),
                expires: None,
            });
        }
        if let Some(file) = variable("AWS_WEB_IDENTITY_TOKEN_FILE") {
            return from(
                "the web identity in AWS_WEB_IDENTITY_TOKEN_FILE",
                from_web_identity(client, &file, region),
            );
        }
        let relative = variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
            .map(|path| format!("{ECS_AGENT}{path}"));
        if let Some(address) = relative.or_else(|| variable("AWS_CONTAINER_CREDENTIALS_FULL_URI")) {
            return from(
                "the container's credential service",
                from_container(client, &address),
            );
        }
        if variable("AWS_EC2_METADATA_DISABLED")
            .is_some_and(|value| value.eq_ignore_ascii_case("false"))
        {
            return from("the metadata service", from_instance_metadata(client));
        }
        Ok(Self {
            credentials: None,
            expires: None,
        })
    }
}

fn from_web_identity(client: &Client, token_file: &str, region: &str) -> io::Result<Keys> {
    let role =
        variable("AWS_ROLE_ARN").ok_or_else(|| io::Error::other("AWS_ROLE_ARN is not set"))?;
    let form = form_urlencoded::Serializer::new(String::new())
        .append_pair("Action", "AssumeRoleWithWebIdentity")
        .append_pair("Version", "2011-06-15")
        .append_pair("RoleArn", &role)
        .append_pair(
            "RoleSessionName",
            variable("AWS_ROLE_SESSION_NAME")
                .as_deref()
                .unwrap_or("schwann"),
        )
        .append_pair("WebIdentityToken", fs::read_to_string(token_file)?.trim())
        .finish();
    let named = variable("AWS_ENDPOINT_URL_STS").or_else(|| variable("AWS_ENDPOINT_URL"));
    let endpoint = named.unwrap_or_else(|| format!("https://sts.{region}.amazonaws.com"));
    let mut request = Request::new(Method::POST, address(&endpoint)?, READ_TIMEOUT);
    request
        .headers
        .push(("content-type", "application/x-www-form-urlencoded".into()));
    request.body = form.as_bytes();

    let answer = text(client, &request)?;
    let field = |name| {
        element(&answer, name).ok_or_else(|| io::Error::other(format!("its answer has no {name}")))
    };
    let credentials = Credentials::new_with_token(
        field("AccessKeyId")?,
        field("SecretAccessKey")?,
        field("SessionToken")?,
    );
    Ok(Keys {
        credentials: Some(credentials),
        expires: field("Expiration")?.parse().ok(),
    })
}

fn from_container(client: &Client, service: &str) -> io::Result<Keys> {
    let url = address(service)?;
    if !may_serve_keys(&url) {
        return Err(io::Error::other(
            "its address must be HTTPS, loopback, or that of the ECS or EKS agent",
        ));
    }
    let token = match variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE") {
        Some(file) => Some(fs::read_to_string(file)?),
        None => variable("AWS_CONTAINER_AUTHORIZATION_TOKEN"),
    };
    let mut request = direct(Method::GET, url);
    request.authorization = token.as_deref().map(str::trim);
    parse_role_keys(&text(client, &request)?)
}

/// The token and the keys must not cross a network in the clear.
fn may_serve_keys(url: &Url) -> bool {
    let is_loopback = match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    };
    url.scheme() == "https"
        || is_loopback
        || url
            .host_str()
            .is_some_and(|host| AGENT_HOSTS.contains(&host))
}

fn from_instance_metadata(client: &Client) -> io::Result<Keys> {
    let service = variable("AWS_EC2_METADATA_SERVICE_ENDPOINT")
        .unwrap_or_else(|| "http://169.254.169.254".into());
    let root = format!("{}/latest", service.trim_end_matches('/'));
    let mut request = direct(Method::PUT, address(&format!("{root}/api/token"))?);
    request
        .headers
        .push(("x-aws-ec2-metadata-token-ttl-seconds", "60".into()));
    let token = text(client, &request)?;
    let get = |role: &str| {
        let mut request = direct(
            Method::GET,
            address(&format!("{root}/meta-data/iam/security-credentials/{role}"))?,
        );
        request
            .headers
            .push(("x-aws-ec2-metadata-token", token.clone()));
        text(client, &request)
    };
    parse_role_keys(&get(get("")?.trim())?)
}

fn parse_role_keys(json: &str) -> io::Result<Keys> {
    // The parser's own message may quote a secret.
    let role = RoleResponse::deserialize(json)
        .map_err(|_| io::Error::other("its answer is not a set of keys"))?;
    Ok(Keys {
        expires: Some(role.expiration()),
        credentials: Some(role.into_credentials()),
    })
}

/// A request that bypasses any proxy, which would otherwise see the keys, or answer with those of
/// its own machine.
fn direct<'a>(method: Method, url: Url) -> Request<'a> {
    Request {
        is_direct: true,
        ..Request::new(method, url, READ_TIMEOUT)
    }
}

fn address(text: &str) -> io::Result<Url> {
    parse_endpoint(text).ok_or_else(|| io::Error::other("its address is malformed"))
}

fn text(client: &Client, request: &Request) -> io::Result<String> {
    transport::retrying(|| {
        let response = client.send(request, |_| false)?;
        if response.status() == 200 {
            transport::read_text(response)
        } else {
            Err(transport::status_failure(response, ""))
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_come_in_the_clear_only_from_this_machine() {
        let allows = |text: &str| may_serve_keys(&Url::parse(text).unwrap());
        for text in [
            ECS_AGENT,
            "http://127.0.0.2:8/a",
            "http://[::1]/",
            "http://[fd00:ec2::23]/",
            "https://a.example",
        ] {
            assert!(allows(text), "{text}");
        }
        for text in [
            "http://a.example/keys",
            "http://192.0.2.1/",
            &format!("{ECS_AGENT}.a.example/"),
        ] {
            assert!(!allows(text), "{text}");
        }
    }
}
