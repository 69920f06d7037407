//! Text as Windows' programs take and give it. This module makes no system call, and so is tested on every system.

pub(super) mod code_page;
pub(super) mod quoting;

/// A script as its interpreter needs it, after the master has made its line ends plain. `cmd` misses
/// labels without CRLF, and PowerShell takes a file with no byte order mark for ANSI.
pub(super) fn encode_script(extension: &str, plain: &[u8]) -> Option<Vec<u8>> {
    let mark = match extension {
        _ if plain.contains(&0) => return None,
        "ps1" if !plain.is_ascii() && str::from_utf8(plain).is_ok() => "\u{feff}",
        "ps1" | "bat" | "cmd" => "",
        _ => return None,
    };
    let lines = plain.split(|&byte| byte == b'\n').map(|it| it.strip_suffix(b"\r").unwrap_or(it));
    Some([mark.into(), Vec::from_iter(lines).join(&b"\r\n"[..])].concat())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_script_gets_the_line_ends_and_the_mark_that_its_interpreter_needs() {
        let dress = |extension, text: &str| {
            super::encode_script(extension, text.as_bytes())
                .map(|it| String::from_utf8(it).unwrap())
        };
        assert_eq!(dress("bat", "a\nb\r\né\n").unwrap(), "a\r\nb\r\né\r\n");
        assert_eq!(
            [dress("ps1", "a\n").unwrap(), dress("ps1", "é").unwrap()],
            ["a\r\n", "\u{feff}é"]
        );
        assert_eq!([dress("sh", "a\n"), dress("cmd", "exit\n\0\n")], [None, None]);
    }
}
