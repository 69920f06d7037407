//! Paths with `{host}`, `{date}` and the other macros.

use std::ffi::OsStr;
use std::str::FromStr;

use covey_types::{JobId, Timestamp};
use jiff::tz::{Offset, TimeZone};

const MAX_PATH_BYTES: usize = 4096;
/// In an expanded path, this comes before the two hex digits of a byte that text cannot hold. No real path has it.
const BYTE_MARK: char = '\0';

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathTemplate(Vec<Part>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Part {
    Text(String),
    Host,
    Ip,
    Zone,
    Job,
    Random,
    Date(String),
    /// A byte that is not part of any UTF-8 character.
    Byte(u8),
}

/// What the macros stand for on one host.
#[derive(Clone, Copy)]
pub struct PathVariables<'a> {
    pub host: &'a str,
    pub ip: &'a str,
    pub zone: &'a str,
    pub job: JobId,
    pub created: Timestamp,
    pub utc_offset_seconds: i32,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TemplateError {
    #[error("a path must have 1 to {MAX_PATH_BYTES} bytes, and no NUL")]
    LengthOrNul,
    #[error("`{0}` has an open `{{`; write `{{{{` for a brace")]
    OpenBrace(String),
    #[error(
        "`{{{0}}}` is not a path macro; there are {{host}}, {{ip}}, {{zone}}, \
         {{job}}, {{random}}, {{date}}, {{date:FORMAT}} and {{byte:80}} to {{byte:FF}}, and `{{{{` is a brace"
    )]
    UnknownMacro(String),
    #[error("cannot write the date as `{format}`: {cause}")]
    DateFormat { format: String, cause: String },
}

impl FromStr for PathTemplate {
    type Err = TemplateError;

    fn from_str(text: &str) -> Result<Self, TemplateError> {
        if text.is_empty() || text.len() > MAX_PATH_BYTES || text.contains('\0') {
            return Err(TemplateError::LengthOrNul);
        }
        let mut parts = Vec::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once('{') {
            parts.push(Part::Text(before.replace("}}", "}")));
            let (part, after) = match after.strip_prefix('{') {
                Some(after) => (Part::Text("{".into()), after),
                None => {
                    let unclosed = || TemplateError::OpenBrace(text.into());
                    let (name, after) = after.split_once('}').ok_or_else(unclosed)?;
                    (Part::named(name)?, after)
                }
            };
            parts.push(part);
            rest = after;
        }
        parts.push(Part::Text(rest.replace("}}", "}")));
        Ok(Self(parts))
    }
}

impl Part {
    fn named(name: &str) -> Result<Self, TemplateError> {
        Ok(match name {
            "host" => Self::Host,
            "ip" => Self::Ip,
            "zone" => Self::Zone,
            "job" => Self::Job,
            "random" => Self::Random,
            "date" => Self::Date("%F".into()),
            _ if let Some(hex) = name.strip_prefix("byte:")
                && let Ok(byte @ 0x80..) = u8::from_str_radix(hex, 16) =>
            {
                Self::Byte(byte)
            }
            _ => match name.strip_prefix("date:").filter(|format| !format.is_empty()) {
                Some(format) => {
                    date(format, Timestamp::default(), 0)?;
                    Self::Date(format.into())
                }
                None => return Err(TemplateError::UnknownMacro(name.into())),
            },
        })
    }
}

impl PathTemplate {
    pub const MACROS: [&str; 6] = ["host", "ip", "zone", "job", "random", "date"];

    /// The template that stands for exactly this text.
    pub fn quote(text: &str) -> String {
        text.replace('{', "{{").replace('}', "}}")
    }

    /// A template that a user has typed, with a macro for each byte that is not UTF-8.
    pub fn from_os(typed: &OsStr) -> String {
        spell_bytes(typed, str::to_owned)
    }

    /// The template that stands for exactly this path.
    pub fn quote_os(path: &OsStr) -> String {
        spell_bytes(path, Self::quote)
    }

    /// The bytes of a path that [`Self::expand`] has given.
    pub fn bytes_of(expanded: &str) -> Vec<u8> {
        let mut parts = expanded.split(BYTE_MARK);
        let mut bytes = Vec::from(parts.next().unwrap_or_default());
        for (hex, text) in parts.filter_map(|part| part.split_at_checked(2)) {
            bytes.extend(u8::from_str_radix(hex, 16).into_iter().chain(text.bytes()));
        }
        bytes
    }

    pub(crate) fn names_the_host(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Host | Part::Ip))
    }

    /// Whether the path has a macro that only a host can expand.
    pub fn varies_by_host(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Host | Part::Ip | Part::Zone | Part::Random))
    }

    pub fn expand(&self, with: PathVariables) -> Result<String, TemplateError> {
        let text = |part: &Part| match part {
            Part::Text(text) => Ok(text.clone()),
            Part::Byte(byte) => Ok(format!("{BYTE_MARK}{byte:02X}")),
            Part::Host => Ok(with.host.into()),
            Part::Ip => Ok(with.ip.into()),
            Part::Zone => Ok(with.zone.into()),
            Part::Job => Ok(with.job.to_string()),
            // The value is derived, so that a host that starts over arrives at the same path.
            Part::Random => {
                let hash = blake3::hash(format!("{} {}", with.job, with.host).as_bytes());
                Ok(hash.to_hex()[..12].into())
            }
            Part::Date(format) => date(format, with.created, with.utc_offset_seconds),
        };
        self.0.iter().map(text).collect()
    }
}

fn spell_bytes(path: &OsStr, spell_text: fn(&str) -> String) -> String {
    let mut template = String::new();
    for chunk in path.as_encoded_bytes().utf8_chunks() {
        template += &spell_text(chunk.valid());
        template.extend(chunk.invalid().iter().map(|byte| format!("{{byte:{byte:02X}}}")));
    }
    template
}

fn date(format: &str, at: Timestamp, utc_offset_seconds: i32) -> Result<String, TemplateError> {
    let formatted = || {
        let zone = TimeZone::fixed(Offset::from_seconds(utc_offset_seconds)?);
        let time = jiff::Timestamp::from_millisecond(at.as_ms() as i64)?.to_zoned_datetime(zone);
        jiff::fmt::strtime::format(format, &time)
    };
    formatted().map_err(|error| TemplateError::DateFormat {
        format: format.into(),
        cause: error.to_string(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(text: &str) -> Result<String, TemplateError> {
        text.parse::<PathTemplate>()?.expand(PathVariables {
            host: "web1",
            ip: "10.0.0.1",
            zone: "root",
            job: JobId(255),
            // 2026-01-30 23:00 UTC, which is the next day for this submitter.
            created: Timestamp::from_ms(1_769_814_000_000),
            utc_offset_seconds: 8 * 3600,
        })
    }

    #[test]
    fn macros_expand_and_doubled_braces_are_text() {
        assert_eq!(expand("/{zone}/{host}-{ip}/").unwrap(), "/root/web1-10.0.0.1/");
        assert_eq!(expand("{job} {date} {date:%H}").unwrap(), "00000000000000ff 2026-01-31 07");
        assert_eq!(expand("{{host}} {{{host}}}").unwrap(), "{host} {web1}");
        assert_eq!(expand("{random}").unwrap().len(), 12);
        for bad in ["", "{}", "{hots}", "{host", "{date:}", "{date:%}", "a\0b"] {
            assert!(expand(bad).is_err(), "{bad}");
        }
    }
}
