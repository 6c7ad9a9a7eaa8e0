//! Reads a list of nodes as people paste it. What it cannot be sure of, it refuses by line.

use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;
use lastcall_rules::text::plain;

use super::layout::{Layout, words};
use crate::args::target::Target;
use crate::terminal::exit::Usage;

const MAX_BYTES: usize = 8 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub target: Target,
    /// Absent for a node given as an argument.
    pub line: Option<usize>,
    /// Why this may not be meant as a node at all. If there is no such node, the list is refused.
    pub doubt: Option<&'static str>,
}

pub fn read(source: impl Read) -> Result<Vec<Listed>, Usage> {
    let mut bytes = Vec::new();
    // Windows PowerShell redirects output as UTF-16.
    let decoded = DecodeReaderBytesBuilder::new().build(source);
    let read = decoded.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes);
    if read.map_err(|error| Usage(format!("could not read it: {error}")))? > MAX_BYTES {
        return Err(Usage(format!("the list is larger than {} MiB", MAX_BYTES >> 20)));
    }
    // Chats and wikis keep a table's columns apart with no-break spaces.
    parse(&String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\u{a0}', " "))
}

fn parse(text: &str) -> Result<Vec<Listed>, Usage> {
    let lines = text.split(['\n', '\r']).zip(1..);
    let lines: Vec<_> = lines.filter(|(line, _)| !is_filler(line)).collect();
    let mut listed = Vec::new();
    let mut layout =
        if let [(only, _)] = lines[..] { Layout::of_only(only) } else { Layout::Plain };
    for (line, number) in lines {
        let refuse = |why| Usage(format!("line {number}, \"{}\": {why}", plain(line.trim(), 80)));
        // The rest of such a cell would otherwise be read as more nodes.
        if line.matches('"').count() % 2 == 1 {
            return Err(refuse("its quote is not closed on the same line"));
        }
        if let Some(headed) = Layout::headed_by(line)
            && (headed.continues(layout) || (!layout.is_table() && listed.is_empty()))
        {
            layout = headed;
            continue;
        }
        for node in layout.nodes_in(line).map_err(refuse)? {
            let target = Target::parse(&node).map_err(refuse)?;
            listed.push(Listed { target, line: Some(number), doubt: layout.doubt() });
        }
    }
    Ok(listed)
}

/// Blank lines and comments, a code block's fence, and Excel's note of its delimiter.
fn is_filler(line: &str) -> bool {
    words(line).is_empty() || line.starts_with("```") || line.starts_with("sep=")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn names(text: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
        let listed = read(text.as_ref()).map_err(|usage| usage.0)?;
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
            "note, name\n \"old, slow\", a\nx, \"b\"\n",
            "Name,Instance ID\nworkers,a\nworkers,b\n",
            "a b",
            "```\nname\u{a0}\u{a0}node\nx-1\u{a0} \u{a0}a\nx-2   b\n```\n",
            "sep=;\nname;zone\na;west\nb;east\n",
            "a   Ready   node\nb   Ready   node\n",
            "NAME      TYPE   ZONE   NODE   READY\npool-x1          west   a      True\npool-x2   big    west   b      True\n",
            "NAMESPACE   NAME   CLUSTER   NODE NAME   PHASE\ncapi        m-1    shop      a           Running\n\
             NAMESPACE   NAME     CLUSTER   NODE NAME   PHASE\ncapi        m-1234   shop      b           Running\n",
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
            (
                "NAME  NODE  READY\nx-1         False\n",
                "line 2, \"x-1         False\": its node column",
            ),
            (
                "NAME  RESTARTS  NODE\nweb   0         a\n",
                "line 2, \"web   0         a\": this is a table of pods",
            ),
            ("a\r\npod/b\x1b[2J\r\n", "line 2, \"pod/b?[2J\": that is not a node's name"),
        ] {
            let refusal = names(text).unwrap_err();
            assert!(refusal.starts_with(start), "{text:?}: {refusal}");
        }
    }

    #[test]
    fn words_that_may_not_be_nodes_are_doubted() {
        for (text, doubted) in [
            ("keep a", true),
            ("NAME   PHASE     ZONE\nm-1    Running   west\n", true),
            ("NAME   STATUS\na      Ready\n", false),
            ("a   Ready   <none>\n", false),
            ("a", false),
        ] {
            assert_eq!(read(text.as_bytes()).unwrap()[0].doubt.is_some(), doubted, "{text:?}");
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
