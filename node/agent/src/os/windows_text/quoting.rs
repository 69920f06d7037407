//! Windows gives a program one line, which each kind of program splits in its own way.

/// Quotes a word for a program that splits its line as Microsoft's C library does, which is nearly every one.
pub(crate) fn for_program(word: &str) -> String {
    if !word.is_empty() && !word.contains([' ', '\t', '\n', '\x0b', '"']) {
        return word.into();
    }
    in_quotes(word, r#"\""#)
}

/// Quotes a word for `cmd`, as an argument of a batch file. The line must reach it in a variable, whose value it does
/// not search for `%` again.
pub(crate) fn for_batch(word: &str) -> Result<String, &'static str> {
    let is_plain = |it: char| it.is_alphanumeric() || r"#$*+-./:?@\_".contains(it);
    match word {
        _ if word.contains(['\r', '\n']) => Err("a batch file's argument cannot have a line break"),
        _ if !word.is_empty() && word.chars().all(is_plain) => Ok(word.into()),
        _ => Ok(in_quotes(word, r#""""#)),
    }
}

/// Quotes a word for a Cygwin program, which expands wildcards outside quotes, and takes any `\` as an escape.
pub(crate) fn for_cygwin(word: &str) -> String {
    // Cygwin takes no backslash as an escape if a word starts with a drive or with a quote and a drive.
    let has_drive = matches!(word.as_bytes(), [letter, b':', ..] if letter.is_ascii_alphabetic());
    let (drive, rest) = word.split_at(has_drive.into());
    format!("{drive}\"{}\"", rest.replace('\\', r"\\").replace('"', r#"\""#))
}

/// Backslashes are doubled where a quote follows them, and only there.
fn in_quotes(word: &str, quote: &str) -> String {
    let parts = word.split('"').map(|part| {
        let backslashes = &part[part.trim_end_matches('\\').len()..];
        format!("{part}{backslashes}")
    });
    format!("\"{}\"", Vec::from_iter(parts).join(quote))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_program_gets_its_own_quoting() {
        for (word, program, batch, cygwin) in [
            (r"C:\a\", r"C:\a\", r"C:\a\", r#"C":\\a\\""#),
            ("", r#""""#, r#""""#, r#""""#),
            (r"a b\", r#""a b\\""#, r#""a b\\""#, r#""a b\\""#),
            (r#"a\"&b"#, r#""a\\\"&b""#, r#""a\\""&b""#, r#""a\\\"&b""#),
            ("%A%=^|", "%A%=^|", r#""%A%=^|""#, r#""%A%=^|""#),
        ] {
            let quoted = [for_program(word), for_batch(word).unwrap(), for_cygwin(word)];
            assert_eq!(quoted, [program, batch, cygwin]);
        }
        assert!(for_batch("a\nb").is_err());
    }
}
