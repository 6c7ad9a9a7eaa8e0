//! Reads the values of flags.

use std::time::Duration;

use lastcall_rules::text::is_object_name;

const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .map_err(|_| "write a duration with its unit, such as 30s, 10m or 1h30m".into())
}

pub fn wait(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|wait| *wait <= 7 * DAY).ok_or("it must be at most 7d".into())
}

pub fn whole_seconds(text: &str, most: u64) -> Result<i32, String> {
    Some(duration(text)?)
        .filter(|given| given.subsec_nanos() == 0 && (1..=most).contains(&given.as_secs()))
        .and_then(|given| given.as_secs().try_into().ok())
        .ok_or(format!("it must be whole seconds, from 1s to {most}s"))
}

pub fn namespace(text: &str) -> Result<String, &'static str> {
    if is_object_name(text) { Ok(text.into()) } else { Err("that is not a namespace's name") }
}

/// As kubectl takes it, so a bare number is seconds.
pub fn request_timeout(text: &str) -> Result<Duration, String> {
    let given = text.parse().map(Duration::from_secs).or_else(|_| duration(text))?;
    Ok(if given.is_zero() { HOUR } else { given.min(HOUR) })
}
