//! A real sshd, for a network's machines.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::{Network, Process, in_repository, needs};

/// Shell text that installs one, and leaves its command in `$sshd`. `deploy` may use sudo, and `plain` may
/// not. Each login prints something first, as many do.
pub(crate) const SSHD: &str = r#"
    dpkg-deb --fsys-tarfile /mnt/sshd.deb | tar x --keep-directory-symlink -C /
    id sshd || useradd --system sshd
    for user in deploy plain; do useradd -m -p '*' -s /bin/bash $user; done
    for home in /root /home/*; do echo "printf 'Welcome \377'" >$home/.bashrc; done
    usermod -p '*' root
    echo 'deploy ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/deploy
    mkdir /run/sshd
    sshd='/usr/sbin/sshd -D -e -f /dev/null -h /mnt/key -o AuthorizedKeysFile=/mnt/key.pub -o StrictModes=no'"#;

impl Network {
    /// Writes what [`SSHD`] needs, and a client's config named `ssh`. `None` if the test must be skipped.
    pub(crate) fn prepare_ssh(&self) -> Option<()> {
        let package = in_repository("target/tools/openssh-server.deb");
        let folder = self.folder.path();
        needs("OpenSSH's server, which `make test` fetches", package.exists()).then_some(())?;
        fs::set_permissions(folder, fs::Permissions::from_mode(0o755)).unwrap();
        fs::copy(package, folder.join("sshd.deb")).unwrap();
        let mut keygen = Command::new("ssh-keygen");
        keygen.args(["-qN", "", "-t", "ed25519", "-f"]).arg(folder.join("key"));
        Process::spawn(&mut keygen).wait().exits(0);
        let key = fs::read_to_string(folder.join("key.pub")).unwrap();
        fs::write(folder.join("known"), format!("* {key}")).unwrap();
        let host = |name: &String| format!("Host {name}\nHostName {}\n", self.address(name, 1));
        let hosts = String::from_iter(self.machines.keys().map(host));
        fs::write(
            folder.join("ssh"),
            format!("IdentityFile key\nUserKnownHostsFile known\n{hosts}"),
        )
        .unwrap();
        Some(())
    }
}
