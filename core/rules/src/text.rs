//! Keeps other people's text harmless in messages, paths and terminals.

/// At most `max_bytes` of `text`, cut on a character boundary, with `?` for each character that
/// could start a line, move a cursor or reorder what is shown.
pub fn plain(text: &str, max_bytes: usize) -> String {
    const ELLIPSIS: char = '…';
    let mut plain: String = text.chars().map(|c| if is_unprintable(c) { '?' } else { c }).collect();
    if plain.len() > max_bytes {
        let room = max_bytes.checked_sub(ELLIPSIS.len_utf8());
        plain.truncate(plain.floor_char_boundary(room.unwrap_or(max_bytes)));
        plain.extend(room.map(|_| ELLIPSIS));
    }
    plain
}

pub fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Whether a node, pod, namespace or clearance could have this name (an RFC 1123 subdomain).
pub fn is_object_name(name: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty()
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

/// A duration as Go programs take it, such as `1h30m` or `1.5h`.
pub fn go_duration(text: &str) -> Option<std::time::Duration> {
    let is_go = text.chars().all(|c| c.is_ascii_digit() || ".hmsunµ".contains(c));
    let text = if text == "0" { "0s" } else { text };
    text.parse::<jiff::SignedDuration>().ok().filter(|_| is_go)?.try_into().ok()
}
