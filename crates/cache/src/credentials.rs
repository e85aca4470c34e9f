//! The keys for a bucket.

use std::io;

use rusty_s3::Credentials;
use rusty_s3::credentials::Ec2SecurityCredentialsMetadataResponse as Answer;
use ureq::Agent;
use ureq::http::Response;

use crate::variable;

/// Those in the usual variables; else, only if the user has said so, those of the machine's role; else none.
pub fn find(agent: &Agent) -> io::Result<Option<Credentials>> {
    if let Some((key, secret)) = variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY")) {
        return Ok(Some(match variable("AWS_SESSION_TOKEN") {
            Some(token) => Credentials::new_with_token(key, secret, token),
            None => Credentials::new(key, secret),
        }));
    }
    let may_ask = variable("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("false"));
    let failed = |error| io::Error::other(format!("the metadata service gave no keys: {error}"));
    may_ask.then(|| of_role(agent).map_err(failed)).transpose()
}

fn of_role(agent: &Agent) -> Result<Credentials, Box<dyn std::error::Error>> {
    let service = variable("AWS_EC2_METADATA_SERVICE_ENDPOINT").unwrap_or_else(|| "http://169.254.169.254".into());
    let root = format!("{}/latest", service.trim_end_matches('/'));
    let text = |response: Response<ureq::Body>| match response.status().as_u16() {
        200 => response.into_body().read_to_string(),
        status => Err(ureq::Error::StatusCode(status)),
    };
    // A proxy would answer with the keys of its own machine, or see these.
    let request = agent.put(format!("{root}/api/token")).config().proxy(None).build();
    let token = text(request.header("x-aws-ec2-metadata-token-ttl-seconds", "60").send_empty()?)?;
    let get = |role: &str| {
        let request =
            agent.get(format!("{root}/meta-data/iam/security-credentials/{role}")).config().proxy(None).build();
        text(request.header("x-aws-ec2-metadata-token", &token).call()?)
    };
    Ok(Answer::deserialize(&get(get("")?.trim())?)?.into_credentials())
}
