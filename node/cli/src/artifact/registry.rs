//! A client for the pull side of a container registry.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use covey_report::plain_text;
use covey_spec::oci::{self, Descriptor};
use data_encoding::HEXLOWER;
use serde::Deserialize;
use ureq::http::header::{ACCEPT, AUTHORIZATION, WWW_AUTHENTICATE};
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, ResponseExt};

use super::credentials::{self, DOCKER_HUB};

const ANSWER_WITHIN: Duration = Duration::from_secs(60);

pub(super) struct Registry {
    agent: Agent,
    name: ImageName,
    /// Like `https://HOST/v2/NAME`.
    base: String,
    authorization: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
struct ImageName {
    host: String,
    repository: String,
    /// A tag or a digest.
    reference: String,
}

impl ImageName {
    /// Reads a name as `docker pull` does.
    fn parse(image: &str) -> anyhow::Result<Self> {
        let is_plain = image.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:@[]".contains(c));
        ensure!(
            is_plain && image.split('/').all(|part| !part.is_empty() && !part.starts_with('.')),
            "that is not an image's name"
        );
        let (host, path) = match image.split_once('/') {
            Some((host, path)) if host == "localhost" || host.contains(['.', ':']) => (host, path),
            _ => (DOCKER_HUB, image),
        };
        let (tagged, digest) =
            path.split_once('@').map_or((path, None), |(tagged, digest)| (tagged, Some(digest)));
        let (repository, tag) = tagged.split_once(':').unwrap_or((tagged, "latest"));
        let library = if host == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
        Ok(Self {
            host: host.into(),
            repository: format!("{library}{repository}"),
            reference: digest.unwrap_or(tag).into(),
        })
    }
}

impl Registry {
    /// Also returns the manifest or index that the image's tag names now.
    pub(super) fn open(image: &str) -> anyhow::Result<(Self, Descriptor)> {
        let name = ImageName::parse(image)?;
        let host = if name.host == DOCKER_HUB { "registry-1.docker.io" } else { &name.host };
        let is_local = is_loopback(&format!("https://{host}").parse()?);
        let agent = new_agent(is_local);
        // As for Docker, a registry on this machine need not have TLS.
        let is_plain = is_local && agent.get(format!("https://{host}/v2/")).call().is_err();
        let base =
            format!("{}://{host}/v2/{}", if is_plain { "http" } else { "https" }, name.repository);
        let path = format!("manifests/{}", name.reference);
        let mut registry = Self { agent, name, base, authorization: None };
        let mut body = registry.get(&path)?;
        let media_type = body.mime_type().unwrap_or_default().into();
        let bytes = body.with_config().limit(oci::MAX_MANIFEST_BYTES).read_to_vec()?;
        let digest = format!(
            "sha256:{}",
            HEXLOWER.encode(ring::digest::digest(&ring::digest::SHA256, &bytes).as_ref())
        );
        let asked = &registry.name.reference;
        ensure!(
            !asked.contains(':') || *asked == digest,
            "the registry has sent {digest} in its place"
        );
        Ok((
            registry,
            Descriptor { media_type, digest, size: bytes.len() as u64, ..Descriptor::default() },
        ))
    }

    pub(super) fn open_blob(&mut self, blob: &Descriptor) -> anyhow::Result<impl Read + use<>> {
        let kind = if blob.is_manifest() { "manifests" } else { "blobs" };
        Ok(self.get(&format!("{kind}/{}", blob.digest))?.into_reader())
    }

    /// A server that the registry redirects to, such as a store of blobs, gets no credentials, even if it asks.
    fn get(&mut self, path: &str) -> anyhow::Result<Body> {
        let mut response = self.get_once(path)?;
        // A token may also have expired during a long copy.
        if response.status() == StatusCode::UNAUTHORIZED
            && is_same_origin(response.get_uri(), &self.base.parse()?)
            && let Some(challenge) = response.headers().get(WWW_AUTHENTICATE)
        {
            self.authorization = self.answer(challenge.to_str()?)?;
            response = self.get_once(path)?;
        }
        self.check(response)
    }

    fn get_once(&self, path: &str) -> anyhow::Result<Response<Body>> {
        let request = self
            .agent
            .get(format!("{}/{path}", self.base))
            .header(ACCEPT, oci::MANIFEST_TYPES.join(", "));
        let request = self
            .authorization
            .iter()
            .fold(request, |request, value| request.header(AUTHORIZATION, value));
        request.call().with_context(|| format!("cannot reach {}", self.name.host))
    }

    /// Returns the header that answers a challenge.
    fn answer(&self, challenge: &str) -> anyhow::Result<Option<String>> {
        #[derive(Deserialize)]
        struct Token {
            token: Option<String>,
            access_token: Option<String>,
        }
        let basic = credentials::find(&self.name.host)?.map(|encoded| format!("Basic {encoded}"));
        let Some((_, parameters)) =
            challenge.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Ok(basic);
        };
        let parameters = parameters_of(parameters);
        let realm: Uri = parameters
            .get("realm")
            .context("the registry names no server for its tokens")?
            .parse()?;
        let is_local = is_loopback(&realm) && is_loopback(&self.base.parse()?);
        ensure!(
            realm.scheme_str() == Some("https") || is_local,
            "the registry's server for tokens, {realm}, has no TLS"
        );
        let request = self
            .agent
            .get(&realm)
            .query("scope", format!("repository:{}:pull", self.name.repository));
        let request = parameters
            .get("service")
            .into_iter()
            .fold(request, |request, service| request.query("service", service));
        let request =
            basic.into_iter().fold(request, |request, value| request.header(AUTHORIZATION, value));
        let response = request.call().with_context(|| format!("cannot reach {realm}"))?;
        let Token { token, access_token } =
            serde_json::from_slice(&self.check(response)?.read_to_vec()?)
                .context("the registry's token cannot be read")?;
        Ok(token.or(access_token).map(|token| format!("Bearer {token}")))
    }

    fn check(&self, response: Response<Body>) -> anyhow::Result<Body> {
        let (status, host, mut body) = (response.status(), &self.name.host, response.into_body());
        if status.is_success() {
            return Ok(body);
        }
        let errors: serde_json::Value =
            serde_json::from_slice(&body.read_to_vec().unwrap_or_default()).unwrap_or_default();
        let cause = errors["errors"][0]["message"]
            .as_str()
            .map(|it| format!(" ({})", plain_text(it)))
            .unwrap_or_default();
        let is_refusal = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        let hint = if is_refusal {
            format!("; if the image is private, run `docker login {host}`")
        } else {
            String::new()
        };
        bail!("{host} answers {status}{cause}{hint}")
    }
}

/// It trusts the system's certificates, and uses the proxy that the environment names, unless the registry `is_local`.
fn new_agent(is_local: bool) -> Agent {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = Vec::from_iter(roots.iter().map(|it| Certificate::from_der(it).to_owned()));
    let provider = covey_pki::tls::crypto_provider();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(provider)
        .build();
    let config = Agent::config_builder()
        .tls_config(tls)
        .http_status_as_error(false)
        .proxy(ureq::Proxy::try_from_env().filter(|_| !is_local));
    config
        .timeout_connect(Some(ANSWER_WITHIN))
        .timeout_send_request(Some(ANSWER_WITHIN))
        .timeout_per_read(Some(ANSWER_WITHIN))
        .build()
        .into()
}

fn is_same_origin(one: &Uri, other: &Uri) -> bool {
    one.scheme() == other.scheme() && one.authority() == other.authority()
}

fn is_loopback(uri: &Uri) -> bool {
    uri.host().is_some_and(|host| {
        host == "localhost"
            || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}

/// Reads `realm="…",service="…"`. Registries quote each value, and none holds a quote.
fn parameters_of(text: &str) -> BTreeMap<&str, &str> {
    let mut parts = text.split('"');
    std::iter::from_fn(|| Some((parts.next()?.trim_matches([',', ' ', '=']), parts.next()?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_read_as_docker_reads_it() {
        let parse = |image| {
            ImageName::parse(image)
                .map(|it| format!("{} {} {}", it.host, it.repository, it.reference))
                .ok()
        };
        assert_eq!(parse("nginx").unwrap(), "docker.io library/nginx latest");
        assert_eq!(parse("grafana/loki:3").unwrap(), "docker.io grafana/loki 3");
        assert_eq!(
            parse("localhost:5000/a/b:1@sha256:00").unwrap(),
            "localhost:5000 a/b sha256:00"
        );
        assert_eq!(["", "a//b", "r.example/../x", "a?b"].map(parse), [None, None, None, None]);
    }

    #[test]
    fn a_challenge_may_have_commas_in_its_values() {
        let parameters =
            parameters_of(r#"realm="https://a/token", scope="repository:x:pull,push",service="s""#);
        assert_eq!([parameters["realm"], parameters["service"]], ["https://a/token", "s"]);
    }
}
