//! Finds the user's login to a container registry, where Docker, Podman and skopeo keep it.

use std::collections::BTreeMap;
use std::env::var_os;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::Context;
use data_encoding::BASE64;
use serde::Deserialize;

use crate::common::read_text;

pub(super) const DOCKER_HUB: &str = "docker.io";
/// The name under which Docker keeps its login to Docker Hub.
const DOCKER_HUB_LOGIN: &str = "https://index.docker.io/v1/";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LoginFile {
    auths: BTreeMap<String, Login>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: Option<String>,
}

#[derive(Deserialize)]
struct Login {
    auth: Option<String>,
}

/// Returns `USER:PASSWORD` in Base64, from the first file that has a login to this registry.
pub(super) fn find(host: &str) -> anyhow::Result<Option<String>> {
    let in_folder =
        |variable, name| var_os(variable).map(|folder| PathBuf::from(folder).join(name));
    let docker = in_folder("DOCKER_CONFIG", "config.json")
        .or_else(|| Some(std::env::home_dir()?.join(".docker/config.json")));
    let files = [
        var_os("REGISTRY_AUTH_FILE").map(PathBuf::from),
        in_folder("XDG_RUNTIME_DIR", "containers/auth.json"),
        docker,
    ];
    let server = if host == DOCKER_HUB { DOCKER_HUB_LOGIN } else { host };
    for path in files.into_iter().flatten().filter(|it| it.exists()) {
        let read = read_text(&path).and_then(|text| Ok(serde_json::from_str(&text)?));
        let LoginFile { auths, cred_helpers, creds_store } =
            read.with_context(|| format!("cannot read the logins in {}", path.display()))?;
        let is_own = |key: &String| {
            key == server
                || key
                    .trim_start_matches("https://")
                    .trim_start_matches("http://")
                    .trim_end_matches('/')
                    == host
        };
        let helper = cred_helpers
            .into_iter()
            .find(|(key, _)| is_own(key))
            .map(|(_, name)| name)
            .or(creds_store);
        let from_helper = helper
            .filter(|it| !it.is_empty())
            .map(|name| ask_helper(&name, server))
            .transpose()?
            .flatten();
        if let Some(login) = from_helper
            .or(auths.into_iter().filter(|(key, _)| is_own(key)).find_map(|(_, it)| it.auth))
        {
            return Ok(Some(login));
        }
    }
    Ok(None)
}

/// A helper exits with an error if it has no login.
fn ask_helper(name: &str, server: &str) -> anyhow::Result<Option<String>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        username: String,
        secret: String,
    }
    let program = format!("docker-credential-{name}");
    let mut helper = Command::new(&program)
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot run {program}"))?;
    helper.stdin.take().context("it has no stdin")?.write_all(server.as_bytes())?;
    let output = helper.wait_with_output()?;
    if !output.status.success() {
        return Ok(None);
    }
    let Answer { username, secret } = serde_json::from_slice(&output.stdout)
        .with_context(|| format!("cannot read the answer of {program}"))?;
    Ok(Some(BASE64.encode(format!("{username}:{secret}").as_bytes())))
}
