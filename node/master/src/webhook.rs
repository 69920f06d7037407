//! Posts each change of an alert, in order, until it is taken. It is signed as Standard Webhooks has it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::http::header::{CONTENT_TYPE, HOST, USER_AGENT};
use axum::http::{Request, StatusCode, Uri};
use covey_base::unix_ms;
use data_encoding::BASE64;
use hyper_util::rt::TokioIo;
use ring::hmac;
use rustls::{ClientConfig, RootCertStore};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use crate::fleet::Mailbox;
use crate::store::{NOTICES, Notice, State};

const LOOK_EVERY: Duration = Duration::from_millis(500);
const POST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REST: Duration = Duration::from_secs(60);
const GIVE_UP_MS: u64 = 86_400_000;
const LEAST_SECRET_BYTES: usize = 16;

#[derive(Clone)]
pub struct Webhook {
    url: Uri,
    key: hmac::Key,
    /// Absent for `http`.
    tls: Option<TlsConnector>,
}

impl Webhook {
    /// Its errors leave the URL out, since many hold a secret of their own.
    pub fn new(url: &str, secret_file: &Path) -> anyhow::Result<Self> {
        let is_sound = |it: &Uri| {
            matches!(it.scheme_str(), Some("http" | "https"))
                && it.authority().is_some_and(|it| !it.as_str().contains('@'))
        };
        let url = url
            .parse()
            .ok()
            .filter(is_sound)
            .context("--webhook must be like https://HOST/PATH, with no user or password")?;
        let read = || {
            let text = std::fs::read_to_string(secret_file)?;
            let text = text.trim_start_matches('\u{feff}').trim();
            let secret = text
                .strip_prefix("whsec_")
                .map_or(Ok(text.into()), |it| BASE64.decode(it.as_bytes()));
            let secret = secret.ok().context("what follows whsec_ is not base64")?;
            ensure!(
                secret.len() >= LEAST_SECRET_BYTES,
                "it must have at least {LEAST_SECRET_BYTES} bytes"
            );
            Ok(hmac::Key::new(hmac::HMAC_SHA256, &secret))
        };
        let key = read().with_context(|| {
            format!("cannot use the webhook's secret {}", secret_file.display())
        })?;
        Ok(Self {
            tls: (url.scheme_str() == Some("https")).then(trust_system).transpose()?,
            url,
            key,
        })
    }

    /// Runs until the lead ends.
    pub(crate) async fn deliver(self, mailbox: Mailbox, state: State) {
        let mut rest = LOOK_EVERY;
        loop {
            let Ok(first) = state.all(NOTICES).next().transpose() else { return };
            let Some(notice) = first else {
                sleep(LOOK_EVERY).await;
                continue;
            };
            let is_stale = notice.id.created_ms() + GIVE_UP_MS < unix_ms();
            let what = format!("{} {}", notice.alert.alert, notice.alert.subject);
            if is_stale {
                tracing::error!(
                    "the webhook has not taken the alert {what} within a day, and will not get it"
                );
            } else if let Err(error) = timeout(POST_TIMEOUT, self.post(&notice))
                .await
                .context("no answer within 10s")
                .flatten()
            {
                rest = (2 * rest).min(MAX_REST);
                tracing::warn!(
                    "the webhook has not taken the alert {what}: {error:#}; will try again"
                );
                sleep(rest).await;
                continue;
            }
            rest = LOOK_EVERY;
            if mailbox.change(move |fleet| fleet.stage([NOTICES.delete(notice.id)])).await.is_err()
            {
                return;
            }
        }
    }

    async fn post(&self, Notice { id, alert }: &Notice) -> anyhow::Result<()> {
        let (state, time) =
            alert.resolved.as_ref().map_or(("firing", &alert.since), |at| ("resolved", at));
        let body =
            json!({"type": format!("alert.{state}"), "timestamp": time, "data": alert}).to_string();
        let (now, authority) =
            (unix_ms() / 1000, self.url.authority().expect("it has been checked"));
        let request = Request::post(self.url.path_and_query().map_or("/", |it| it.as_str()))
            .header(HOST, authority.as_str())
            .header(CONTENT_TYPE, "application/json")
            .header(USER_AGENT, concat!("covey/", env!("CARGO_PKG_VERSION")))
            .header("webhook-id", id.to_string())
            .header("webhook-timestamp", now)
            .header("webhook-signature", signature(&self.key, &format!("{id}.{now}.{body}")))
            .body(body)?;
        let host = authority.host().trim_matches(['[', ']']);
        let port = authority.port_u16().unwrap_or(if self.tls.is_some() { 443 } else { 80 });
        let tcp = covey_link::connect_tcp(&format!("{}:{port}", authority.host())).await?;
        let status = match &self.tls {
            Some(tls) => {
                exchange(tls.connect(host.to_owned().try_into()?, tcp).await?, request).await?
            }
            None => exchange(tcp, request).await?,
        };
        ensure!(status.is_success(), "it answered {status}");
        Ok(())
    }
}

fn signature(key: &hmac::Key, text: &str) -> String {
    format!("v1,{}", BASE64.encode(hmac::sign(key, text.as_bytes()).as_ref()))
}

fn trust_system() -> anyhow::Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    ensure!(
        !roots.is_empty(),
        "this system trusts no CA, so --webhook cannot use https; install ca-certificates, or set SSL_CERT_FILE"
    );
    let builder = ClientConfig::builder_with_provider(covey_pki::tls::crypto_provider())
        .with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into())
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<String>,
) -> anyhow::Result<StatusCode> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::select! {
        biased;
        response = sender.send_request(request) => Ok(response?.status()),
        Err(error) = connection => Err(error.into()),
    }
}
