//! Reads a list of nodes as people paste it. What it cannot be sure of, it refuses by line.

use lastcall_rules::text::plain;

use crate::exit::Usage;
use crate::target::Target;

pub const MAX_BYTES: usize = 8 << 20;
const DELIMITERS: [char; 3] = [',', ';', '\t'];
/// Headings of the node column, in lower case and without punctuation.
const HEADINGS: [&str; 7] =
    ["name", "names", "node", "nodes", "nodename", "hostname", "providerid"];
/// What follows the name in `kubectl get nodes --no-headers`.
const STATUSES: [&str; 3] = ["Ready", "NotReady", "Unknown"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub target: Target,
    /// Absent for a node given as an argument.
    pub line: Option<usize>,
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Listed>, Usage> {
    if bytes.len() > MAX_BYTES {
        return Err(Usage(format!("the list is larger than {} MiB", MAX_BYTES >> 20)));
    }
    let text = decode(bytes).replace("\r\n", "\n");
    let mut listed = Vec::new();
    let mut layout = Layout::Plain;
    for (line, number) in text.split(['\n', '\r']).zip(1..) {
        let refuse = |why| Usage(format!("line {number}, \"{}\": {why}", plain(line.trim(), 80)));
        if words(line).is_empty() {
            continue;
        }
        // The rest of such a cell would otherwise be read as more nodes.
        if line.matches('"').count() % 2 == 1 {
            return Err(refuse("its quote is not closed on the same line"));
        }
        if let Some(headed) = Layout::headed_by(line)
            && (headed == layout || (layout == Layout::Plain && listed.is_empty()))
        {
            layout = headed;
            continue;
        }
        let target = layout.node_in(line).and_then(Target::parse).map_err(refuse)?;
        listed.push(Listed { target, line: Some(number) });
    }
    Ok(listed)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    /// One node to a line.
    Plain,
    /// A table as kubectl prints it, with the node first.
    Aligned,
    /// A table as a spreadsheet saves it.
    Delimited { delimiter: char, column: usize },
}

impl Layout {
    /// The layout that `line` announces, if it is a header row.
    fn headed_by(line: &str) -> Option<Self> {
        let words = words(line);
        match line.chars().find(|c| DELIMITERS.contains(c)) {
            _ if is_heading(&words.concat()) => Some(Self::Plain),
            Some(delimiter) => {
                let column = cells(line, delimiter).position(is_heading)?;
                Some(Self::Delimited { delimiter, column })
            }
            None => is_heading(words.first()?).then_some(Self::Aligned),
        }
    }

    fn node_in(self, line: &str) -> Result<&str, &'static str> {
        match (self, &words(line)[..]) {
            (Self::Delimited { delimiter, column }, _) => cells(line, delimiter)
                .nth(column)
                .filter(|cell| !cell.is_empty())
                .ok_or("its node column is empty"),
            (Self::Aligned, [name, ..]) | (Self::Plain, [name]) => Ok(name),
            (Self::Plain, [name, status, ..]) if STATUSES.contains(status) => Ok(name),
            _ => Err("write one node to a line, or a table with a column headed NAME"),
        }
    }
}

/// Windows PowerShell redirects output as UTF-16.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks::<2>();
        let cut_short = odd.first().map(|_| 0xfffd);
        String::from_utf16_lossy(
            &pairs.iter().copied().map(unit).chain(cut_short).collect::<Vec<_>>(),
        )
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    }
}

/// The words before any comment.
fn words(line: &str) -> Vec<&str> {
    let content = line.split('#').next().unwrap_or_default();
    let words = content.split(|c: char| c.is_whitespace() || DELIMITERS.contains(&c));
    words.map(unwrapped).filter(|word| !word.is_empty()).collect()
}

fn cells(line: &str, delimiter: char) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    let ends_cell = move |c| {
        quoted ^= c == '"';
        c == delimiter && !quoted
    };
    line.split(ends_cell).map(unwrapped)
}

fn unwrapped(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"'\u{feff}\u{200b}".contains(c))
}

fn is_heading(text: &str) -> bool {
    HEADINGS.contains(&text.to_ascii_lowercase().replace([' ', '-', '_', ':'], "").as_str())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::remove::seeded;

    fn names(text: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
        let listed = parse(text.as_ref()).map_err(|usage| usage.0)?;
        Ok(listed.iter().map(|listed| listed.target.to_string()).collect())
    }

    #[test]
    fn the_usual_ways_of_saving_a_list_give_the_same_nodes() {
        let utf16 = "\u{feff}a\r\nb\r\n".encode_utf16().flat_map(u16::to_le_bytes);
        assert_eq!(names(utf16.collect::<Vec<_>>()).unwrap(), ["a", "b"]);
        for text in [
            "\u{feff}a\rb",
            "# old pool\na # rack 1\n\"b\",\n,,\n",
            "NAME  STATUS  AGE\na  Ready  5d\nNAME  STATUS  AGE\nb  NotReady  5d\n",
            "a  Ready,SchedulingDisabled  <none>\nb  NotReady  <none>\n",
            "note,name\n\"old, slow\",a\n,b\n",
            "name,role\na,node\nb,node\n",
            "Node name;Zone\na;west\nb;east\n",
        ] {
            assert_eq!(names(text).unwrap(), ["a", "b"], "{text:?}");
        }
    }

    #[test]
    fn a_line_that_could_mean_two_things_is_refused_by_number() {
        for (text, start) in [
            ("a\n\nb c\n", "line 3, \"b c\": write one node to a line"),
            ("NAME\nb,c\n", "line 2, \"b,c\": write one node to a line"),
            ("Node name\nb,c\n", "line 2, \"b,c\": write one node to a line"),
            ("name,zone\na copy,west\n", "line 2, \"a copy,west\": that is not a node's name"),
            ("name,note\na,\"keep\nb\"\n", "line 2, \"a,\"keep\": its quote is not closed"),
            ("name,replacement\n,b\n", "line 2, \",b\": its node column is empty"),
            ("a\r\npod/b\x1b[2J\r\n", "line 2, \"pod/b?[2J\": that is not a node's name"),
        ] {
            let refusal = names(text).unwrap_err();
            assert!(refusal.starts_with(start), "{text:?}: {refusal}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_pasted_list_reads_like_a_clean_one(
            rows in prop::collection::vec(
                ("[a-z]{1,6}-[0-9]{1,3}(\\.internal)?", "(node/|nodes/)?", any::<bool>(), "[ \t]{0,2}", 1..3_usize),
                0..12,
            ),
            header in "(NAME|Node|node_name|)",
            newline in "\n|\r\n|\r",
        ) {
            let mut text = format!("{header}{newline}");
            for (name, prefix, upper, pad, newlines) in &rows {
                let line = format!("{pad}{prefix}{name}{pad}{}", newline.repeat(*newlines));
                text += &if *upper { line.to_uppercase() } else { line };
            }
            prop_assert_eq!(names(text), Ok(rows.into_iter().map(|row| row.0).collect()));
        }

        #[test]
        fn any_bytes_give_nodes_or_a_harmless_message_that_names_a_line(
            bytes in prop::collection::vec(any::<u8>(), 0..40),
        ) {
            match names(bytes) {
                Ok(names) => prop_assert!(names.iter().all(|name| Target::parse(name).is_ok())),
                Err(why) => prop_assert!(why.starts_with("line ") && !why.contains(char::is_control)),
            }
        }
    }
}
