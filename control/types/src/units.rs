//! Times, sizes, rates and modes, as users write them and as jobs carry them.

use std::time::Duration;

/// A text that is not a time, a size, a rate or a mode. Each variant has the text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnitError {
    #[error("`{0}` is not a time; write seconds, or like 500ms, 30s, 5m, 1h or 2d")]
    Time(String),
    #[error("`{0}` is more than ten years")]
    TimeTooLong(String),
    #[error("`{0}` is not a size like 512MB or 2GiB")]
    Size(String),
    #[error("`{text}` may be bytes or bits; write {number}B/s or {number}bit/s")]
    AmbiguousRate { text: String, number: String },
    #[error("`{0}` has no unit; write it like 50MB/s")]
    RateWithoutUnit(String),
    #[error("`{0}` is not a rate like 50MB/s, of at least 1kB/s")]
    Rate(String),
    #[error("`{0}` is not an octal mode like 644")]
    Mode(String),
}

const UNITS: [(&str, f64); 5] =
    [("d", 86_400.0), ("h", 3600.0), ("m", 60.0), ("s", 1.0), ("ms", 0.001)];
const MIN_RATE: u64 = 1000;
const TEN_YEARS_SECONDS: f64 = 3650.0 * 86_400.0;

/// Reads seconds (`1.5`), or amounts with units (`5m`, `1h30m`).
pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    let bad = || UnitError::Time(text.into());
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.trim();
    let mut seconds = 0.0;
    let bare = rest.chars().all(numeric);
    loop {
        let (amount, tail) = rest.split_at(rest.find(|c| !numeric(c)).unwrap_or(rest.len()));
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let unit = if bare { "s" } else { unit.trim() };
        let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit).ok_or_else(bad)?;
        seconds += amount.parse::<f64>().map_err(|_| bad())? * scale;
        rest = tail;
        if seconds > TEN_YEARS_SECONDS {
            return Err(UnitError::TimeTooLong(text.into()));
        }
        if rest.is_empty() {
            return Ok(Duration::from_secs_f64(seconds));
        }
    }
}

/// Writes a time in the largest unit that divides it, or else in seconds.
pub fn format_duration(ms: u64) -> String {
    let seconds = ms as f64 / 1000.0;
    let whole = UNITS[..3].iter().find(|(_, scale)| seconds > 0.0 && seconds % scale == 0.0);
    let (unit, scale) = whole.unwrap_or(&("s", 1.0));
    format!("{}{unit}", seconds / scale)
}

/// Reads a size like `512MB`, `2GiB` or `4096`.
pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    let size = text.trim().parse::<bytesize::ByteSize>().ok().filter(|size| size.0 < 1 << 62);
    size.map(|size| size.0).ok_or_else(|| UnitError::Size(text.into()))
}

/// Writes a size in the kind of unit that it was probably given in.
pub fn format_size(bytes: u64) -> String {
    let display = bytesize::ByteSize(bytes).display();
    let binary = bytes.is_multiple_of(1024) && !bytes.is_multiple_of(1_000_000);
    if binary { display.iec() } else { display.si() }.to_string().replace(".0 ", " ")
}

/// Reads a rate like `50MB/s` or `400Mbit/s`, as bytes a second.
pub fn parse_rate(text: &str) -> Result<u64, UnitError> {
    let size = text.trim().strip_suffix("/s").unwrap_or(text.trim());
    if let Some(number) = size.strip_suffix('b') {
        return Err(UnitError::AmbiguousRate { text: text.into(), number: number.into() });
    }
    // A bare number is refused, since rsync would read it as KiB.
    if size.ends_with(|it: char| it.is_ascii_digit()) {
        return Err(UnitError::RateWithoutUnit(text.into()));
    }
    let bytes = match size.strip_suffix("bit") {
        Some(bits) => parse_size(bits).map(|bits| bits / 8),
        None => parse_size(size),
    };
    bytes.ok().filter(|&bytes| bytes >= MIN_RATE).ok_or_else(|| UnitError::Rate(text.into()))
}

pub fn parse_mode(text: &str) -> Result<u16, UnitError> {
    let mode = u16::from_str_radix(text, 8)
        .ok()
        .filter(|&mode| mode <= 0o7777 && text.len() >= 3 && !text.starts_with('+'));
    mode.ok_or_else(|| UnitError::Mode(text.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_and_written() {
        for (text, written) in
            [("0", "0s"), ("1.5", "1.5s"), ("500ms", "0.5s"), ("600", "10m"), ("1h 30m", "90m")]
        {
            assert_eq!(format_duration(parse_duration(text).unwrap().as_millis() as u64), written);
        }
        for bad in ["", "-1", "5x", "m", "1h30", "1e3", "1.2.3", "99999999999999999999d"] {
            assert!(parse_duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn sizes_are_read_and_written() {
        for (text, written) in [("64MB", "64 MB"), ("1.5 GiB", "1.5 GiB"), ("17", "17 B")] {
            assert_eq!(format_size(parse_size(text).unwrap()), written);
        }
        for bad in ["", "-1", "MB", "1x", "99999999999EB"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn rates_are_read() {
        assert_eq!(
            ["50MB/s", "1MiB", "80Mbit/s"].map(parse_rate),
            [50_000_000, 1 << 20, 10_000_000].map(Ok)
        );
        assert!(
            ["0B", "50B", "50000", "fast", "5MB/h", "16Mb/s", "16mb"]
                .iter()
                .all(|bad| parse_rate(bad).is_err())
        );
    }
}
