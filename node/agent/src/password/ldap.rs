//! Checks a password by binding to a directory as its user, always over TLS.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use covey_access::Ldap;
use ldap3::{LdapConn, LdapConnSettings, dn_escape};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use super::{Rejection, Verifier};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// RFC 4511, appendix A.
const INVALID_CREDENTIALS: u32 = 49;
const BUSY_OR_UNAVAILABLE: [u32; 2] = [51, 52];

impl Verifier for Ldap {
    fn verify(&self, user: &str, password: &str) -> Result<(), Rejection> {
        let unavailable = |error| Rejection::Unavailable(format!("{}: {error:#}", self.url));
        let bound = connect(self)
            .map_err(unavailable)?
            .simple_bind(&self.bind_dn.replace("{user}", &dn_escape(user)), password);
        let cause = match bound {
            Ok(result) if result.rc == 0 => return Ok(()),
            Ok(result) if result.rc == INVALID_CREDENTIALS => "invalid credentials".into(),
            Ok(result) if BUSY_OR_UNAVAILABLE.contains(&result.rc) => {
                return Err(unavailable(anyhow::anyhow!("{result}")));
            }
            Ok(result) => result.to_string(),
            Err(error) => error.to_string(),
        };
        Err(Rejection::Refused(format!("the directory refuses the password of {user}: {cause}")))
    }
}

fn connect(ldap: &Ldap) -> anyhow::Result<LdapConn> {
    // StartTLS is left out for an `ldaps` URL, and must succeed for any other.
    let mut settings = LdapConnSettings::new().set_conn_timeout(CONNECT_TIMEOUT).set_starttls(true);
    if let Some(config) = tls_config(ldap)? {
        settings = settings.set_config(config);
    }
    // The error's text already includes its cause.
    LdapConn::with_settings(settings, &ldap.url).map_err(|error| anyhow::anyhow!("{error}"))
}

/// Returns `None` where the system's own CAs are to be trusted.
pub(super) fn tls_config(ldap: &Ldap) -> anyhow::Result<Option<Arc<ClientConfig>>> {
    let Some(path) = &ldap.ca else { return Ok(None) };
    let read = || {
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(&std::fs::read(path)?) {
            roots.add(certificate?)?;
        }
        ensure!(!roots.is_empty(), "it holds no certificate in PEM form");
        let builder = ClientConfig::builder_with_provider(covey_pki::tls::crypto_provider());
        Ok(builder
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth())
    };
    read()
        .map(|config| Some(config.into()))
        .with_context(|| format!("cannot use the directory's CA {path}"))
}
