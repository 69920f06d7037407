//! Prometheus's text format, and a port that serves it.
//!
//! The `prometheus-client` crate writes OpenMetrics, which has another media type, and other names for
//! counters in its `HELP` and `TYPE` lines.

use std::convert::Infallible;
use std::fmt::{Display, Write};
use std::path::Path;
use std::time::Duration;

use covey_link::{Listener, PreAuthLimiter};
use covey_pki::Identity;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;

pub const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
const MAX_SCRAPES: usize = 16;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Metrics {
    text: String,
    family: &'static str,
}

impl Metrics {
    /// Starts with what every daemon has.
    pub fn of_daemon(identity: &Identity, data: &Path) -> Self {
        let mut metrics = Self::default();
        let usage = covey_base::usage();
        let version = [("version", env!("CARGO_PKG_VERSION"))];
        metrics.gauge("covey_build_info", "The version that is running.").add(&version, 1);
        let expiry = identity.credentials().expires_at.as_ms() / 1000;
        metrics
            .gauge(
                "covey_certificate_expiry_timestamp_seconds",
                "When this daemon's certificate expires.",
            )
            .set(expiry);
        if let Ok(space) = covey_base::disk_space(data) {
            metrics
                .gauge("covey_disk_free_bytes", "Free space for the data folder.")
                .set(space.free_bytes);
            metrics
                .gauge("covey_disk_size_bytes", "The size of the data folder's disk.")
                .set(space.size_bytes);
        }
        metrics.gauge("process_resident_memory_bytes", "Memory in use.").set(usage.resident_bytes);
        metrics.gauge("process_open_fds", "Open files and sockets.").set(usage.open_files);
        metrics.gauge("process_max_fds", "The limit on those.").set(usage.most_files);
        metrics
            .counter("process_cpu_seconds_total", "Processor time.")
            .set(usage.process_time.as_secs_f64());
        metrics
    }

    /// Begins a family of gauges. The samples that follow belong to it, until another family
    /// begins.
    pub fn gauge(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "gauge", help)
    }

    pub fn counter(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "counter", help)
    }

    pub fn histogram(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "histogram", help)
    }

    pub fn set(&mut self, value: impl Display) {
        self.add(&[], value);
    }

    pub fn add(&mut self, labels: &[(&str, &str)], value: impl Display) {
        self.add_part("", labels, value);
    }

    /// Adds a sample whose name ends with `part`, such as `_sum`.
    pub fn add_part(&mut self, part: &str, labels: &[(&str, &str)], value: impl Display) {
        let quote =
            |text: &str| text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        let labels =
            Vec::from_iter(labels.iter().map(|(name, text)| format!("{name}=\"{}\"", quote(text))));
        let labels =
            if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        _ = writeln!(self.text, "{}{part}{labels} {value}", self.family);
    }

    pub fn into_text(self) -> String {
        self.text
    }

    fn begin(&mut self, name: &'static str, kind: &str, help: &str) -> &mut Self {
        _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        self.family = name;
        self
    }
}

/// Answers `/metrics` over plain HTTP, to anyone. `gather` gives `None` if the daemon is stopping.
pub async fn serve<F>(listener: Listener, gather: impl Fn() -> F + Clone + Send + Sync + 'static)
where
    F: Future<Output = Option<Metrics>> + Send + 'static,
{
    let pre_auth = PreAuthLimiter::new(MAX_SCRAPES);
    loop {
        let (socket, from) = listener.accept().await;
        let (Some(slot), gather) = (pre_auth.enter(from.ip()), gather.clone()) else { continue };
        let service = service_fn(move |request: Request<_>| {
            let gathering = (request.uri().path() == "/metrics").then(&gather);
            async move { Ok::<_, Infallible>(answer(gathering).await) }
        });
        tokio::spawn(async move {
            let scrape =
                Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
            _ = tokio::time::timeout(SCRAPE_TIMEOUT, slot.hold(async { Ok(scrape.await) })).await;
        });
    }
}

async fn answer(gathering: Option<impl Future<Output = Option<Metrics>>>) -> Response<String> {
    let (status, text) = match gathering {
        None => (StatusCode::NOT_FOUND, "only /metrics is served here\n".into()),
        Some(gathering) => match gathering.await {
            Some(metrics) => (StatusCode::OK, metrics.into_text()),
            None => (StatusCode::SERVICE_UNAVAILABLE, String::new()),
        },
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_quotes_or_its_line() {
        let mut metrics = Metrics::default();
        metrics.counter("runs_total", "Runs.").add(&[("zone", "a\"\\\n"), ("kind", "b")], 2);
        let text = metrics.into_text();
        let sample = r#"runs_total{zone="a\"\\\n",kind="b"} 2"#;
        let expected = ["# HELP runs_total Runs.", "# TYPE runs_total counter", sample];
        assert_eq!(Vec::from_iter(text.lines()), expected);
    }
}
