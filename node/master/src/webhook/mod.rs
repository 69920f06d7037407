//! Posts a change of an alert to the operator's URL, signed as Standard Webhooks has it.

mod client;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use covey_api::Alert;
use covey_types::JobId;
use data_encoding::BASE64;
use hyper::Request;
use hyper::header::{CONTENT_TYPE, USER_AGENT};
use hyper_util::client::proxy::matcher::Matcher;
use ring::hmac;
use serde_json::json;
use tokio::time::timeout;

use self::client::Client;

const POST_TIMEOUT: Duration = Duration::from_secs(10);
const LEAST_SECRET_BYTES: usize = 16;

#[derive(Clone)]
pub struct Webhook {
    client: Client,
    key: hmac::Key,
}

impl Webhook {
    /// Takes the proxy from `https_proxy`, `http_proxy`, `all_proxy` and `no_proxy`, as curl does.
    pub fn new(url: &str, secret_file: &Path) -> anyhow::Result<Self> {
        let client = Client::new(url, &proxies_from_environment())?;
        let key = read_key(secret_file).with_context(|| {
            format!("cannot use the webhook's secret {}", secret_file.display())
        })?;
        Ok(Self { client, key })
    }

    /// `id` is the same each time that one change is posted.
    pub(crate) async fn post(&self, id: JobId, alert: &Alert) -> anyhow::Result<()> {
        let (state, time) = match &alert.resolved {
            None => ("firing", &alert.since),
            Some(resolved) => ("resolved", resolved),
        };
        let body =
            json!({"type": format!("alert.{state}"), "timestamp": time, "data": alert}).to_string();
        let now = covey_base::wall_time().as_ms() / 1000;
        let request = Request::post("/")
            .header(CONTENT_TYPE, "application/json")
            .header(USER_AGENT, concat!("covey/", env!("CARGO_PKG_VERSION")))
            .header("webhook-id", id.to_string())
            .header("webhook-timestamp", now)
            .header("webhook-signature", signature(&self.key, &format!("{id}.{now}.{body}")))
            .body(body)?;
        let status = timeout(POST_TIMEOUT, self.client.send(request))
            .await
            .ok()
            .context("no answer within 10s")??;
        ensure!(status.is_success(), "it answered {status}");
        Ok(())
    }
}

fn signature(key: &hmac::Key, text: &str) -> String {
    format!("v1,{}", BASE64.encode(hmac::sign(key, text.as_bytes()).as_ref()))
}

fn proxies_from_environment() -> Matcher {
    // `Matcher` applies `*` to names, but not to IP addresses.
    let no_proxy = std::env::var("NO_PROXY").or_else(|_| std::env::var("no_proxy"));
    if no_proxy.is_ok_and(|list| list.trim() == "*") {
        return Matcher::builder().build();
    }
    Matcher::from_env()
}

fn read_key(secret_file: &Path) -> anyhow::Result<hmac::Key> {
    let saved = std::fs::read(secret_file)?;
    // A byte order mark, which Windows editors write, selects the encoding.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&saved);
    ensure!(!is_malformed, "it is not text");
    let secret = match text.trim().strip_prefix("whsec_") {
        Some(encoded) => {
            BASE64.decode(encoded.as_bytes()).ok().context("what follows whsec_ is not base64")?
        }
        None => text.trim().into(),
    };
    ensure!(secret.len() >= LEAST_SECRET_BYTES, "it must have at least {LEAST_SECRET_BYTES} bytes");
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &secret))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_the_same_however_an_editor_saved_it() {
        let secret = "a secret of some length";
        let expected = signature(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), "text");
        let marked = format!("\u{feff}{secret}\r\n");
        let utf16 = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
        let encoded = format!("whsec_{}\n", BASE64.encode(secret.as_bytes()));
        let file = tempfile::NamedTempFile::new().unwrap();
        for saved in [secret.as_bytes(), marked.as_bytes(), &utf16, encoded.as_bytes()] {
            std::fs::write(&file, saved).unwrap();
            assert_eq!(signature(&read_key(file.path()).unwrap(), "text"), expected);
        }
    }
}
