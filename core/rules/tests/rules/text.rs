use lastcall_rules::text::{is_object_name, plain};
use proptest::prelude::*;

use crate::seeded;

#[test]
fn text_cannot_start_a_line_or_move_a_cursor() {
    assert_eq!(plain("a\nb\u{1b}[2J\u{202e}é", 99), "a?b?[2J?é");
    assert_eq!(plain("ééé", 5), "é…");
}

#[test]
fn a_name_cannot_reach_into_a_path_or_a_selector() {
    assert!(is_object_name("ip-10-0-1-7.ec2.internal"));
    for name in ["", "..", "a/b", "a,b=c", "a?b", "A", "-a", "a.", &"a".repeat(254)] {
        assert!(!is_object_name(name), "{name}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn plain_text_fits_and_is_printable(text: String, max_bytes in 0_usize..40) {
        let cut = plain(&text, max_bytes);
        prop_assert!(cut.len() <= max_bytes && !cut.contains(char::is_control));
        prop_assert_eq!(plain(&cut, max_bytes), cut);
    }
}
