//! Times, as users write them and as jobs carry them.

use std::time::Duration;

/// Milliseconds since 1970.
pub type UnixMs = u64;

const UNITS: [(&str, f64); 5] =
    [("d", 86_400.0), ("h", 3600.0), ("m", 60.0), ("s", 1.0), ("ms", 0.001)];
const TEN_YEARS_SECONDS: f64 = 3650.0 * 86_400.0;

/// Reads seconds (`1.5`), or amounts with units (`5m`, `1h30m`).
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let bad = || format!("`{text}` is not a time; write seconds, or like 500ms, 30s, 5m, 1h or 2d");
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let (mut rest, mut seconds) = (text.trim(), 0.0);
    let bare = rest.chars().all(numeric);
    loop {
        let (amount, tail) = rest.split_at(rest.find(|c| !numeric(c)).unwrap_or(rest.len()));
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let unit = if bare { "s" } else { unit.trim() };
        let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit).ok_or_else(bad)?;
        seconds += amount.parse::<f64>().map_err(|_| bad())? * scale;
        rest = tail;
        if seconds > TEN_YEARS_SECONDS {
            return Err(format!("`{text}` is more than ten years"));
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
}
