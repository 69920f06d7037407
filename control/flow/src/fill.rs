//! Puts values in place of `{name}`. Each kind of word has its own guard, so that a value stays data.

use covey_hosts::{HostSet, check_name};
use covey_report::plain_text;
use covey_spec::{PathTemplate, split_host};

use crate::diagnostic::{Fault, fault};

/// A name's value, or `None` for one that is not the flow's, and whose braces are left as they are.
pub(crate) type Lookup<'a> = &'a dyn Fn(&str) -> Result<Option<String>, Fault>;

pub(crate) fn is_name(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && !text.starts_with(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Each `{name}` in a word, with its offset. `{{` is no opening, and nor is a regex's `\p{` or `\x{`.
pub(crate) fn names(word: &str) -> Vec<(usize, &str)> {
    let mut names = Vec::new();
    let mut from = 0;
    while let Some(at) = word[from..].find('{').map(|at| from + at) {
        let rest = &word[at + 1..];
        from = at + 1 + usize::from(rest.starts_with('{'));
        let is_escaped =
            ["\\p", "\\P", "\\x", "\\u", "\\b"].iter().any(|it| word[..at].ends_with(it));
        let name = rest[..rest.floor_char_boundary(65)].split_once('}').map(|(name, _)| name);
        names.extend(name.filter(|name| is_name(name) && !is_escaped).map(|name| (at, name)));
    }
    names
}

fn replace(
    word: &str,
    lookup: Lookup,
    guard: impl Fn(&str, String) -> Result<String, Fault>,
) -> Result<String, Fault> {
    const MAX_BYTES: usize = 128 << 10;
    let mut filled = String::new();
    let mut from = 0;
    for (at, name) in names(word) {
        if let Some(value) = lookup(name)? {
            filled += &word[from..at];
            filled += &guard(name, value)?;
            from = at + name.len() + 2;
        }
        if filled.len() > MAX_BYTES {
            return Err(fault(
                "with its values, this word is over 128 KiB",
                "push the data as a file",
            ));
        }
    }
    Ok(filled + &word[from..])
}

fn unfit(name: &str, value: &str, why: &str, hint: &str) -> Fault {
    let value = plain_text(&value[..value.floor_char_boundary(100)]);
    fault(format!("{{{name}}} is `{value}`, which {why}"), hint)
}

/// Fills in a word in which no character has a special meaning.
pub(crate) fn text(word: &str, lookup: Lookup) -> Result<String, Fault> {
    replace(word, lookup, |_, value| Ok(value))
}

/// Fills in a regex, in which a value matches only itself.
pub(crate) fn regex(word: &str, lookup: Lookup) -> Result<String, Fault> {
    replace(word, lookup, |_, value| Ok(format!("(?:{})", regex::escape(&value))))
}

/// Checks a transfer's source, whose wildcards are expanded, so that a value may have no `*` or `?`.
pub(crate) fn check_source(word: &str, lookup: Lookup) -> Result<(), Fault> {
    let check = |name: &str, value: String| match covey_spec::has_star_or_question_mark(&value) {
        true => Err(unfit(name, &value, "has wildcards", "write them in the flow itself")),
        false => Ok(value),
    };
    replace(word, lookup, check).map(drop)
}

/// Fills in a glob, in which a value may have no wildcards.
pub(crate) fn glob(word: &str, lookup: Lookup) -> Result<String, Fault> {
    let filled = replace(word, lookup, |name, value| {
        if value.contains(['*', '?', '[', ']', '{', '}', ',', '\\']) {
            return Err(unfit(name, &value, "has wildcards", "write them in the flow itself"));
        }
        Ok(value)
    })?;
    // A value must not turn an `--exclude` into one of rsync's other kinds of rule.
    let is_rule = |text: &str| text == "!" || text.starts_with("+ ") || text.starts_with("- ");
    if is_rule(&filled) && !is_rule(word) {
        return Err(fault(
            format!(
                "with its values this is `{}`, which is a rule and no name",
                plain_text(&filled)
            ),
            "write **/ before it",
        ));
    }
    Ok(filled)
}

/// Fills in a host set. A parameter that is the whole word may be a set, and an output that is the
/// whole word may be a list of names. Any other value must be a name, or a part of one.
pub(crate) fn set(word: &str, lookup: Lookup) -> Result<String, Fault> {
    replace(word, lookup, |name, value| {
        let is_whole_word = word.len() == name.len() + 2;
        if is_whole_word && !name.ends_with("_output") {
            return match value.parse::<HostSet>() {
                Ok(set) if set.steps().next().is_none() => Ok(value),
                Ok(_) => {
                    Err(unfit(name, &value, "names a step", "write @step: in the flow itself"))
                }
                Err(error) => Err(unfit(name, &value, "is no set of hosts", &error.to_string())),
            };
        }
        let parts = if is_whole_word { value.split_whitespace().collect() } else { vec![&*value] };
        let fits_a_name =
            |part: &&str| !part.is_empty() && check_name("", &format!("x{part}")).is_ok();
        if parts.is_empty() || !parts.iter().all(fits_a_name) {
            let hint = "here a value has only letters, digits, - _ and .";
            return Err(unfit(name, &value, "is not a host's name", hint));
        }
        Ok(parts.join(","))
    })
}

/// Fills in a [`PathTemplate`]. No value can lead out of the folders that are written before it.
pub(crate) fn path(word: &str, lookup: Lookup) -> Result<String, Fault> {
    let filled = replace(word, lookup, |name, value| {
        let refuse = |why: &str, hint: &str| Err(unfit(name, &value, why, hint));
        if value.is_empty() {
            return refuse("is empty", "a path needs a value");
        }
        if value.contains(char::is_control) {
            return refuse("is not one plain line", "a path takes one");
        }
        if value.ends_with('/') {
            return refuse("ends with a slash", "leave it out, or write it in the flow");
        }
        if value.starts_with(['/', '~']) && word.starts_with(&format!("{{{name}}}")) {
            let hint = format!("to allow any folder, write /{{{name}}}");
            return refuse("leaves the folder that the path starts in", &hint);
        }
        if count_dot_parts(&value) > 0 {
            let hint = "no value can have a `..` or `.` part";
            return refuse("leads out of the path that is written", hint);
        }
        Ok(PathTemplate::quote(&value))
    })?;
    // Written dots can still stand alone beside a value's slash, as in `..{name}`.
    if count_dot_parts(&filled) > count_dot_parts(word) {
        let message = format!("`{}` leads out of the path that is written", plain_text(&filled));
        return Err(fault(message, "no value can make a `..` part"));
    }
    Ok(filled)
}

fn count_dot_parts(path: &str) -> usize {
    path.split('/').filter(|part| matches!(*part, "." | "..")).count()
}

/// Divides `HOST:PATH` as it is written, so that no value decides which machine a path is on.
pub(crate) fn split_host_as_written(word: &str) -> (Option<&str>, &str) {
    let mut blanked = word.to_owned();
    for (at, name) in
        names(word).into_iter().filter(|(_, name)| !PathTemplate::MACROS.contains(name))
    {
        blanked.replace_range(at..at + name.len() + 2, &"x".repeat(name.len() + 2));
    }
    match split_host(&blanked).0.map(|host| host.len() + 2 * usize::from(word.starts_with('['))) {
        Some(length) => (Some(&word[..length]), &word[length + 1..]),
        None => (None, word),
    }
}

/// Fills in a path that may have `HOST:` before it.
pub(crate) fn host_and_path(word: &str, lookup: Lookup) -> Result<String, Fault> {
    let (host, rest) = split_host_as_written(word);
    let path = path(rest, lookup)?;
    let Some(host) = host else {
        return Ok(if split_host(&path).0.is_some() { format!("./{path}") } else { path });
    };
    Ok(format!("{}:{path}", self::host(host, lookup)?))
}

/// Fills in the one host before a colon.
pub(crate) fn host(word: &str, lookup: Lookup) -> Result<String, Fault> {
    let filled = text(word, lookup)?;
    if filled != word && check_name("", &filled).is_err() {
        let message = format!("`{word}` is `{}`, which is not a host's name", plain_text(&filled));
        return Err(fault(message, "HOST:PATH takes one host"));
    }
    Ok(filled)
}

#[cfg(test)]
mod tests {
    use super::*;

    type Filler = fn(&str, Lookup) -> Result<String, Fault>;

    fn fill(with: Filler, word: &str, value: &str) -> Option<String> {
        with(word, &|name| Ok(["v", "v_output"].contains(&name).then(|| value.into()))).ok()
    }

    #[test]
    fn a_value_stays_data() {
        for (with, word, value, expected) in [
            (
                host_and_path as Filler,
                "/a/{v}/{host}{{v}}",
                "b/{c}",
                Some("/a/b/{{c}}/{host}{{v}}"),
            ),
            (host_and_path, "{v}:/{v}", "db1", Some("db1:/db1")),
            (host_and_path, "[::1]:{v}", "a", Some("[::1]:a")),
            (host_and_path, "{v}", "db1:/etc", Some("./db1:/etc")),
            (host_and_path, "/{v}", "/etc", Some("//etc")),
            (host_and_path, "{v}:a", "db[1-2]", None),
            (host_and_path, "db1:{v}", "/etc", None),
            (host_and_path, "db1:{v}/a", "~", None),
            (host_and_path, "a/{v}", "../b", None),
            (host_and_path, "a/..{v}", "/b", None),
            (host_and_path, "a/{v}", "", None),
            (host_and_path, "a/{v}", "b/", None),
            (host_and_path, "a/{v}", "b\nc", None),
            (set, "{v}", "web[1-3],@db", Some("web[1-3],@db")),
            (set, "{v_output}", "a\nb", Some("a,b")),
            (set, "{v_output}", "*", None),
            (set, "{v_output}", "", None),
            (set, "web{v}", "1,*", None),
            (regex, r"\p{v}{v}[0-9]{1,3}", "1.4|", Some(r"\p{v}(?:1\.4\|)[0-9]{1,3}")),
            (glob, "{a,b}{v}", "*", None),
            (glob, "{v}", "!", None),
            (glob, "{v}*", "+ ", None),
            (glob, "+ {v}", "!", Some("+ !")),
        ] {
            assert_eq!(fill(with, word, value).as_deref(), expected, "{word} with {value}");
        }
    }

    #[test]
    fn no_value_leads_out_of_the_written_folder_or_to_another_machine() {
        let mut filled_count = 0;
        for seed in 0..20_000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut some = |parts: &[&str]| {
                String::from_iter(
                    (0..random.usize(1..5)).map(|_| parts[random.usize(..parts.len())]),
                )
            };
            let value = some(&[".", "/", "a", ":", "{host}", "}", "{", "-", "..", "~"]);
            let word = some(&["{v}", "{v}", ".", "b/", "c"]);
            let Some(filled) = fill(host_and_path, &word, &value) else { continue };
            let ups = |path: &str| path.split('/').filter(|it| *it == "..").count();
            assert!(
                ups(&filled) <= ups(&word) && !filled.starts_with(['/', '~']),
                "seed {seed}: {filled}"
            );
            assert!(split_host(&filled).0.is_none(), "seed {seed}: {filled}");
            assert!(!filled.parse::<PathTemplate>().unwrap().varies_by_host(), "seed {seed}");
            filled_count += 1;
        }
        assert!(filled_count > 4000);
    }
}
