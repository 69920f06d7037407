//! The files that set a login's variables: those of pam_env.conf(5), and the locale's.

use std::collections::BTreeMap;

pub(super) struct Assignment {
    name: String,
    value: Value,
}

enum Value {
    Plain(Vec<u8>),
    /// Both values may refer to variables and items. `overriding` counts unless it expands to nothing.
    Rule {
        default: Option<Vec<u8>>,
        overriding: Option<Vec<u8>>,
    },
    Unset,
}

/// What `@{NAME}` can stand for.
pub(super) struct Items<'a> {
    pub(super) user: &'a [u8],
    pub(super) home: &'a [u8],
    pub(super) shell: &'a [u8],
}

/// Splits a file into lines as PAM does: a `#` starts a comment even between quotes, and a last backslash joins the next line.
pub(super) fn logical_lines(text: &[u8]) -> Vec<Vec<u8>> {
    let mut lines = Vec::new();
    let mut pending = Vec::new();
    for line in text.split(|&byte| byte == b'\n').filter(|line| !line.contains(&0)) {
        let comment = line.iter().position(|&byte| byte == b'#');
        let line = &line[..comment.unwrap_or(line.len())];
        if line.trim_ascii().is_empty() {
            continue;
        }
        match line.trim_ascii_end().strip_suffix(b"\\") {
            Some(start) if comment.is_none() => pending.extend(start),
            _ => lines.push([&std::mem::take(&mut pending)[..], line].concat()),
        }
    }
    lines
}

/// Lines of `NAME=VALUE`, as in `/etc/environment`. Nothing in a value is expanded.
pub(super) fn parse_pairs(text: &[u8]) -> Vec<Assignment> {
    logical_lines(text).iter().filter_map(|line| parse_pair(line)).collect()
}

/// The locale's variables in a file that a shell would read, and so with no space after a value.
pub(super) fn parse_locale(text: &[u8]) -> Vec<Assignment> {
    let is_locale = |it: &Assignment| {
        matches!(it.name.as_str(), "LANG" | "LANGUAGE") || it.name.starts_with("LC_")
    };
    let lines = logical_lines(text);
    lines.iter().filter_map(|line| parse_pair(line.trim_ascii_end())).filter(is_locale).collect()
}

fn parse_pair(line: &[u8]) -> Option<Assignment> {
    let line = line.trim_ascii_start();
    let line = line.strip_prefix(b"export ").unwrap_or(line);
    let mut parts = line.splitn(2, |&byte| byte == b'=');
    let is_name = |name: &&[u8]| {
        !name.is_empty() && name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let name = String::from_utf8_lossy(parts.next().filter(is_name)?).into();
    // As in pam_env, the two quotes need not be alike, and the second may be missing.
    let value = match parts.next() {
        Some([b'"' | b'\'', inside @ .., b'"' | b'\''] | [b'"' | b'\'', inside @ ..] | inside) => {
            Value::Plain(inside.to_vec())
        }
        None => Value::Unset,
    };
    Some(Assignment { name, value })
}

/// Lines of `NAME [DEFAULT=VALUE] [OVERRIDE=VALUE]`. A line of any other form is left out.
pub(super) fn parse_rules(text: &[u8]) -> Vec<Assignment> {
    logical_lines(text).iter().filter_map(|line| parse_rule(line)).collect()
}

fn parse_rule(line: &[u8]) -> Option<Assignment> {
    let (name, mut rest) = split_word(line);
    let name = str::from_utf8(name).ok().filter(|it| !it.is_empty() && !it.contains('='))?;
    let mut default = None;
    let mut overriding = None;
    while !rest.trim_ascii_start().is_empty() {
        let option = rest.trim_ascii_start();
        let (slot, value) = match option.strip_prefix(b"DEFAULT=") {
            Some(value) => (&mut default, value),
            None => (&mut overriding, option.strip_prefix(b"OVERRIDE=")?),
        };
        if let Some(quoted) = value.strip_prefix(b"\"") {
            let end = quoted.iter().position(|&byte| byte == b'"')?;
            *slot = Some(quoted[..end].to_vec());
            rest = &quoted[end + 1..];
        } else {
            let (word, after) = split_word(value);
            *slot = (!word.is_empty()).then(|| word.to_vec());
            rest = after;
        }
    }
    Some(Assignment { name: name.into(), value: Value::Rule { default, overriding } })
}

fn split_word(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len()))
}

type Variables = BTreeMap<String, Vec<u8>>;

pub(super) fn evaluate(assignments: &[Assignment], items: &Items) -> Variables {
    let mut variables = Variables::new();
    for Assignment { name, value } in assignments {
        let expanded = |text: &Option<Vec<u8>>| Some(expand(text.as_ref()?, &variables, items));
        let value = match value {
            Value::Plain(bytes) => Some(bytes.clone()),
            Value::Rule { default, overriding } => {
                expanded(overriding).filter(|it| !it.is_empty()).or_else(|| expanded(default))
            }
            Value::Unset => None,
        };
        match value {
            Some(value) => variables.insert(name.clone(), value),
            None => variables.remove(name),
        };
    }
    variables
}

fn expand(mut text: &[u8], variables: &Variables, items: &Items) -> Vec<u8> {
    let mut expanded = Vec::new();
    loop {
        text = match text {
            [] => return expanded,
            [b'\\', byte @ (b'$' | b'@' | b'\\' | b'"'), rest @ ..] => {
                expanded.push(*byte);
                rest
            }
            [b'\\', rest @ ..] => rest,
            [sign @ (b'$' | b'@'), b'{', rest @ ..] => {
                let mut parts = rest.splitn(2, |&byte| byte == b'}');
                let name = String::from_utf8_lossy(parts.next().unwrap_or_default());
                expanded.extend(match (sign, &*name) {
                    (b'$', name) => variables.get(name).map_or(&[][..], Vec::as_slice),
                    (_, "PAM_USER") => items.user,
                    (_, "HOME") => items.home,
                    (_, "SHELL") => items.shell,
                    _ => &[],
                });
                parts.next().unwrap_or_default()
            }
            [byte, rest @ ..] => {
                expanded.push(*byte);
                rest
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(assignments: &[Assignment]) -> Vec<String> {
        let items = Items { user: b"ada", home: b"/home/ada", shell: b"/bin/sh" };
        let show = |(name, value): (_, Vec<u8>)| format!("{name}={}", value.escape_ascii());
        evaluate(assignments, &items).into_iter().map(show).collect()
    }

    #[test]
    fn pairs_lose_their_quotes_and_comments_and_are_not_expanded() {
        let text =
            b"A=\"a b\"\n export B='$A'\n#C=1\nD=d#e\nE=\xe9\\\nf\nnot a name=1\nF=1\nF\nG=\nH=\0";
        assert_eq!(shown(&parse_pairs(text)), ["A=a b", "B=$A", "D=d", r"E=\xe9f", "G="]);
    }

    #[test]
    fn rules_expand_earlier_variables_and_the_users_items() {
        let text = br#"
A DEFAULT=@{HOME}/bin OVERRIDE=${NONE}
B DEFAULT=no OVERRIDE="${A} \${A} @{PAM_USER}"
C DEFAULT=""
D DEFAULT=1
D
E WRONG=1"#;
        assert_eq!(
            shown(&parse_rules(text)),
            ["A=/home/ada/bin", "B=/home/ada/bin ${A} ada", "C="]
        );
    }

    #[test]
    fn a_locale_file_gives_only_the_locale() {
        let text = b"LANG=\"de_DE.UTF-8\" # ours\nSYSFONT=latarcyrheb\nLC_TIME=C\n";
        assert_eq!(shown(&parse_locale(text)), ["LANG=de_DE.UTF-8", "LC_TIME=C"]);
    }
}
