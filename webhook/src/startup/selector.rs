//! Label selectors as `kubectl --selector` takes them.

use kube::core::{Expression, Selector};
use lastcall_rules::text::is_object_name;

pub fn parse(selector: &str) -> Result<Selector, String> {
    if selector.trim().is_empty() {
        return Ok(Selector::default());
    }
    let mut in_set = false;
    let terms = selector.split(|c| {
        in_set = (in_set || c == '(') && c != ')';
        c == ',' && !in_set
    });
    terms.map(str::trim).map(term).collect()
}

fn term(term: &str) -> Result<Expression, String> {
    if let Some((head, set)) = term.split_once('(') {
        let set =
            set.strip_suffix(')').ok_or_else(|| format!("{term:?} lacks a closing bracket"))?;
        let values = set.split(',').map(value).collect::<Result<_, _>>()?;
        return match *head.split_whitespace().collect::<Vec<_>>() {
            [name, "in"] => Ok(Expression::In(key(name)?, values)),
            [name, "notin"] => Ok(Expression::NotIn(key(name)?, values)),
            _ => Err(format!("{term:?} should read like \"pool in (a,b)\"")),
        };
    }
    if let Some((name, text)) = term.split_once("!=") {
        return Ok(Expression::NotEqual(key(name)?, value(text)?));
    }
    if let Some((name, text)) = term.split_once("==").or_else(|| term.split_once('=')) {
        return Ok(Expression::Equal(key(name)?, value(text)?));
    }
    match term.strip_prefix('!') {
        Some(name) => Ok(Expression::DoesNotExist(key(name)?)),
        None => Ok(Expression::Exists(key(term)?)),
    }
}

/// A label's or a taint's key.
pub fn key(key: &str) -> Result<String, String> {
    let key = key.trim();
    let (prefix, name) = key.split_once('/').map_or((None, key), |(p, name)| (Some(p), name));
    let valid = prefix.is_none_or(is_object_name) && !name.is_empty() && is_label_text(name);
    valid.then(|| key.to_owned()).ok_or_else(|| format!("{key:?} is not a valid key"))
}

fn value(value: &str) -> Result<String, String> {
    let value = value.trim();
    let valid = is_label_text(value).then(|| value.to_owned());
    valid.ok_or_else(|| format!("{value:?} is not a valid label value"))
}

fn is_label_text(text: &str) -> bool {
    const PUNCTUATION: [char; 3] = ['-', '_', '.'];
    text.len() <= 63
        && text.chars().all(|c| c.is_ascii_alphanumeric() || PUNCTUATION.contains(&c))
        && text.trim_matches(PUNCTUATION) == text
}

#[cfg(test)]
mod tests {
    use kube::core::SelectorExt;

    use super::parse;

    #[test]
    fn selects_as_kubectl_does() {
        let labels = [("pool", "ci"), ("example.com/zone", "a")];
        let labels = labels.map(|(k, v)| (k.to_owned(), v.to_owned())).into();
        for (selector, matches) in [
            ("", true),
            ("pool=ci", true),
            (" pool == ci , example.com/zone ", true),
            ("pool!=ci", false),
            ("gpu!=yes", true),
            ("pool in (web, ci),example.com/zone notin (b)", true),
            ("pool notin (ci)", false),
            ("!pool", false),
            ("pool=ci,gpu", false),
            ("pool=", false),
        ] {
            assert_eq!(parse(selector).unwrap().matches(&labels), matches, "{selector}");
        }
    }

    #[test]
    fn names_what_it_cannot_read() {
        for (selector, cause) in [
            ("pool: ci", "\"pool: ci\" is not a valid key"),
            ("pool=ci,", "\"\" is not a valid key"),
            ("pool=a=b", "\"a=b\" is not a valid label value"),
            ("pool in (a", "lacks a closing bracket"),
            ("pool within (a)", "should read like"),
        ] {
            let error = parse(selector).unwrap_err();
            assert!(error.contains(cause), "{selector}: {error}");
        }
    }
}
