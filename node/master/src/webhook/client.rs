//! Sends an HTTP request to one URL, on a connection of its own, directly or through a proxy.

use std::sync::Arc;

use anyhow::{Context, ensure};
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper::http::uri::Scheme;
use hyper::{Request, StatusCode, Uri};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tower_service::Service;

#[derive(Clone)]
pub(super) struct Client {
    url: Uri,
    /// Absent for an `http` URL.
    tls: Option<TlsConnector>,
    proxy: Option<Intercept>,
}

impl Client {
    /// Errors leave the URL out, since many URLs hold a secret.
    pub(super) fn new(url: &str, proxies: &Matcher) -> anyhow::Result<Self> {
        let is_valid = |url: &Uri| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url.authority().is_some_and(|authority| !authority.as_str().contains('@'))
        };
        let url = url.parse().ok().filter(is_valid);
        let url =
            url.context("--webhook must be like https://HOST/PATH, with no user or password")?;
        let proxy = proxies.intercept(&url);
        if let Some(proxy) = &proxy {
            ensure!(
                proxy.uri().scheme() == Some(&Scheme::HTTP),
                "--webhook cannot use the proxy {}; name an http:// proxy, or add the webhook's host to no_proxy",
                proxy.uri()
            );
        }
        let is_https = url.scheme() == Some(&Scheme::HTTPS);
        let tls = if is_https { Some(trust_system_cas()?) } else { None };
        Ok(Self { url, tls, proxy })
    }

    /// Sends `request` to this client's URL, whatever URI the request has.
    pub(super) async fn send(&self, mut request: Request<String>) -> anyhow::Result<StatusCode> {
        let authority = self.url.authority().expect("`new` has checked the URL");
        request.headers_mut().insert(HOST, authority.as_str().parse()?);
        *request.uri_mut() = self.url.path_and_query().map_or("/", |it| it.as_str()).parse()?;

        let mut connector = HttpConnector::new();
        connector.enforce_http(false);
        let tcp = match &self.proxy {
            None => connector.call(self.url.clone()).await?,
            Some(proxy) if self.tls.is_some() => {
                let mut tunnel = Tunnel::new(proxy.uri().clone(), connector);
                if let Some(credentials) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(credentials.clone());
                }
                let tunnelled = tunnel.call(self.url.clone()).await;
                tunnelled.with_context(|| format!("cannot tunnel through {}", proxy.uri()))?
            }
            // A proxy forwards plain HTTP by the whole URL. Many allow tunnels only to port 443.
            Some(proxy) => {
                *request.uri_mut() = self.url.clone();
                if let Some(credentials) = proxy.basic_auth() {
                    request.headers_mut().insert(PROXY_AUTHORIZATION, credentials.clone());
                }
                let connected = connector.call(proxy.uri().clone()).await;
                connected.with_context(|| format!("cannot reach the proxy {}", proxy.uri()))?
            }
        };
        let tcp = tcp.into_inner();
        let stream: Box<dyn Stream> = match &self.tls {
            Some(tls) => {
                let host = authority.host().trim_matches(['[', ']']).to_owned();
                Box::new(tls.connect(host.try_into()?, tcp).await?)
            }
            None => Box::new(tcp),
        };
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::select! {
            biased;
            response = sender.send_request(request) => Ok(response?.status()),
            Err(error) = connection => Err(error.into()),
        }
    }
}

/// Lets TCP and TLS share one compiled copy of hyper's client.
trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

fn trust_system_cas() -> anyhow::Result<TlsConnector> {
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

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::TcpListener;

    use super::*;

    /// Gives the head of one request, and answers it with 403.
    async fn refuse_one(listener: TcpListener) -> String {
        let mut stream = BufReader::new(listener.accept().await.unwrap().0);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(stream.read_line(&mut head).await.unwrap(), 0);
        }
        stream.write_all(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n").await.unwrap();
        head.to_lowercase()
    }

    fn post() -> Request<String> {
        Request::post("/").body(String::new()).unwrap()
    }

    #[tokio::test]
    async fn a_proxy_forwards_http_and_tunnels_https() {
        for (url, first_line, status) in [
            ("http://hooks.invalid/a?b", "post http://hooks.invalid/a?b http/1.1", Some(403)),
            ("https://hooks.invalid/a?b", "connect hooks.invalid:443 http/1.1", None),
        ] {
            let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = format!("http://me:secret@{}", proxy.local_addr().unwrap());
            let client = Client::new(url, &Matcher::builder().all(address).build()).unwrap();
            let (head, sent) = tokio::join!(refuse_one(proxy), client.send(post()));
            assert_eq!(head.lines().next(), Some(first_line));
            assert!(head.contains("proxy-authorization: basic bwu6c2vjcmv0"), "{head}");
            assert!(!format!("{sent:?}").contains("secret"));
            assert_eq!(sent.ok().map(|it| it.as_u16()), status);
        }
    }

    #[tokio::test]
    async fn a_host_in_no_proxy_is_reached_directly() {
        for no_proxy in ["127.0.0.0/8", "example.invalid, 127.0.0.1"] {
            let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("http://{}/hook", server.local_addr().unwrap());
            let unusable = || Matcher::builder().all("socks5://proxy.invalid");
            assert!(Client::new(&url, &unusable().build()).is_err());
            let client = Client::new(&url, &unusable().no(no_proxy).build()).unwrap();
            let (head, status) = tokio::join!(refuse_one(server), client.send(post()));
            assert_eq!(head.lines().next(), Some("post /hook http/1.1"));
            assert_eq!(status.unwrap(), StatusCode::FORBIDDEN);
        }
    }
}
