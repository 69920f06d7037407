//! `covey user`: users, their rights and limits, and their bearer tokens.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use covey_access::{Ability, Right};
use covey_api::{BearerRequest, Client, GrantRequest, NewUser, Profile, UserInfo, UserLimits};
use covey_pki::SecretKey;
use covey_types::parse_duration;

use crate::common::connect::ClientFlags;
use crate::common::output::{Format, note};

#[derive(clap::Subcommand)]
pub(crate) enum UserCommand {
    /// Add a user, who has no rights but those given here
    #[command(
        after_help = "Example:\n  covey user add ada --hosts @web --as deploy --can exec,push --out ada.toml"
    )]
    Add {
        #[command(flatten)]
        grant: RightsArgs,
        /// Write the user's profile here. Without it, the user can have only bearer tokens
        #[arg(long, value_name = "PROFILE")]
        out: Option<PathBuf>,
    },
    /// Give a user another right, or change their limits
    #[command(
        after_help = "Example:\n  covey user grant ada --hosts 'db*' --as postgres --can pull"
    )]
    Grant {
        #[command(flatten)]
        grant: RightsArgs,
        /// Take away the user's earlier rights
        #[arg(long)]
        replace: bool,
    },
    /// List users and their rights
    #[command(after_help = "Example:\n  covey user list")]
    List(Format),
    /// Print a bearer token for the API
    #[command(after_help = "Example:\n  covey user token ada --ttl 7d")]
    Token {
        #[command(flatten)]
        user: OneUser,
        /// How long it is good for [default: 30d]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        ttl: Option<Duration>,
    },
    /// Shut a user out for good, and cancel their jobs
    #[command(after_help = "Example:\n  covey user revoke ada")]
    Revoke(OneUser),
}

#[derive(clap::Args)]
pub(crate) struct OneUser {
    #[arg(value_parser = crate::common::name_parser("user name"))]
    name: String,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub(crate) struct RightsArgs {
    #[command(flatten)]
    user: OneUser,
    /// Where: names, wildcards, groups and labels
    #[arg(long, value_name = "SET", requires = "can")]
    hosts: Option<String>,
    /// As which OS users. The first is the default, and '*' is any
    #[arg(long = "as", value_name = "OSUSER", value_delimiter = ',', requires = "can")]
    run_as: Vec<String>,
    #[arg(long, value_name = "ACTION", value_delimiter = ',')]
    can: Vec<Ability>,
    /// At most this many hosts run the user's jobs at once. 0 is no limit
    #[arg(long, value_name = "N")]
    max_tasks: Option<u32>,
    /// At most this many requests a second. 0 is no limit
    #[arg(long, value_name = "N")]
    max_rate: Option<u32>,
    /// The user's jobs wait for a second person
    #[arg(long, value_name = "true|false", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    needs_approval: Option<bool>,
}

pub(crate) async fn user(flags: &ClientFlags, command: UserCommand) -> anyhow::Result<()> {
    let client = flags.client()?;
    let (users, format) = match command {
        UserCommand::Add { grant, out } => {
            (vec![add(flags, &client, &grant, out).await?], grant.user.format)
        }
        UserCommand::Grant { grant, replace } => {
            let request = GrantRequest { replace, ..grant.request() };
            ensure!(
                replace || !grant.is_empty(),
                "there is nothing to grant; give --can, or a limit"
            );
            (vec![client.change_rights(&grant.user.name, &request).await?], grant.user.format)
        }
        UserCommand::List(format) => (client.users().await?, format),
        UserCommand::Revoke(user) => (vec![client.revoke_user(&user.name).await?], user.format),
        UserCommand::Token { user, ttl } => {
            let request = BearerRequest { ttl_seconds: ttl.map(|ttl| ttl.as_secs_f64()) };
            let bearer = client.create_bearer_token(&user.name, &request).await?;
            return user.format.print(&bearer, &bearer.token);
        }
    };
    format.table(&users, ["USER", "RIGHTS", "LIMITS"], |user| {
        let rights = match Vec::from_iter(user.rights.iter().map(ToString::to_string)) {
            _ if user.revoked => "revoked".into(),
            rights if rights.is_empty() => "none".into(),
            rights => rights.join("; "),
        };
        [user.name.clone(), rights, describe_limits(user.limits)]
    })
}

/// Adds a user. The key is made here, and the master never sees it. A name cannot be used twice, so all that could
/// fail is tried before the user is added.
async fn add(
    flags: &ClientFlags,
    client: &Client,
    grant: &RightsArgs,
    out: Option<PathBuf>,
) -> anyhow::Result<UserInfo> {
    let name = grant.user.name.clone();
    let key = SecretKey::generate();
    client.change_rights(&name, &GrantRequest { dry_run: true, ..grant.request() }).await?;
    if let Some(out) = &out {
        let tried = std::fs::File::create_new(out).and_then(|_| std::fs::remove_file(out));
        tried.with_context(|| format!("cannot write the profile {}", out.display()))?;
    }
    let public = out.is_some().then(|| data_encoding::HEXLOWER.encode(&key.public().0));
    let user = client.add_user(&NewUser { name, key: public }).await?;
    match out.zip(user.certificate.as_ref()) {
        Some((out, pem)) => {
            let credentials = client.identity().credentials().with_certificate(pem.clone());
            let mut profile = Profile::new(&user.name, &key, credentials);
            profile.masters = flags.profile()?.masters;
            profile.save(&out)?;
        }
        None => note(format_args!(
            "covey: with no --out, {0} has no profile; `covey user token {0}` gives a token",
            user.name
        )),
    }
    if grant.is_empty() {
        return Ok(UserInfo { certificate: None, ..user });
    }
    let granted = client.change_rights(&user.name, &grant.request()).await;
    granted.with_context(|| format!("{} has been added, with no rights yet", user.name))
}

fn describe_limits(UserLimits { max_tasks, max_rate, needs_approval }: UserLimits) -> String {
    let limits = [
        max_tasks.map(|most| format!("{most} tasks")),
        max_rate.map(|most| format!("{most} requests/s")),
        needs_approval.then(|| "needs approval".into()),
    ];
    Vec::from_iter(limits.into_iter().flatten()).join(", ")
}

impl RightsArgs {
    fn request(&self) -> GrantRequest {
        let right = Right {
            hosts: self.hosts.clone(),
            run_as: self.run_as.clone(),
            can: self.can.iter().copied().collect(),
        };
        GrantRequest {
            right: (!self.can.is_empty()).then_some(right),
            max_tasks: self.max_tasks,
            max_rate: self.max_rate,
            needs_approval: self.needs_approval,
            ..GrantRequest::default()
        }
    }

    fn is_empty(&self) -> bool {
        self.can.is_empty()
            && self.max_tasks.is_none()
            && self.max_rate.is_none()
            && self.needs_approval.is_none()
    }
}
