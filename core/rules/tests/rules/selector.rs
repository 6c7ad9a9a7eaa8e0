use lastcall_rules::selector::Selector;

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
        assert_eq!(selector.parse::<Selector>().unwrap().matches(&labels), matches, "{selector}");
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
        let error = selector.parse::<Selector>().unwrap_err();
        assert!(error.contains(cause), "{selector}: {error}");
    }
}
