//! Where in a list's line the node is.

const DELIMITERS: [char; 3] = [',', ';', '\t'];
/// Headings of the node's column, in lower case and without punctuation. The first group wins,
/// since a NAME beside one of those names something else, such as a `NodeClaim` or a Machine.
const HEADINGS: [&[&str]; 2] =
    [&["node", "nodename", "instanceid"], &["name", "names", "nodes", "hostname", "providerid"]];
/// Headings that kubectl prints for such other things, and never for nodes.
const OTHER_HEADINGS: [&str; 5] = ["PHASE", "CLUSTER", "CAPACITY", "READY", "NODE"];
/// What follows the name in `kubectl get nodes --no-headers`.
const STATUSES: [&str; 3] = ["Ready", "NotReady", "Unknown"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// One node to a line.
    Plain,
    /// Every node on the only line, as `-o jsonpath` prints them.
    OneLine,
    /// A table as kubectl prints it. Cells may be empty, so the node is found by its position.
    Aligned {
        start: usize,
    },
    /// Such a table of machines, which names no nodes. Some clouds name a node as its machine.
    Machines,
    Pods,
    /// A table as a spreadsheet saves it.
    Delimited {
        delimiter: char,
        column: usize,
    },
}

impl Layout {
    /// The layout of a list that has only this line.
    pub fn of_only(line: &str) -> Self {
        let is_plain = Self::Plain.nodes_in(line).is_ok() || line.contains([',', ';']);
        if is_plain { Self::Plain } else { Self::OneLine }
    }

    /// The layout that `line` announces, if it is a header row.
    pub fn headed_by(line: &str) -> Option<Self> {
        let words = words(line);
        if node_column(&[words.concat()]).is_some() {
            return Some(Self::Plain);
        }
        if let Some(delimiter) = line.chars().find(|c| DELIMITERS.contains(c)) {
            let column = node_column(&cells(line, delimiter))?;
            return Some(Self::Delimited { delimiter, column });
        }
        let (starts, headings): (Vec<_>, Vec<_>) = aligned_cells(line).unzip();
        // A row of data may have the role `node`, but it starts with no heading.
        let is_header =
            !line.contains(char::is_lowercase) || node_column(words.get(..1)?).is_some();
        let column = node_column(&headings).filter(|column| *column == 0 || is_header);
        let column = column.or_else(|| node_column(words.get(..1)?))?;
        let names_nodes = HEADINGS[0].contains(&&*simplified(headings[column]));
        Some(if words.contains(&"RESTARTS") {
            Self::Pods
        } else if column > 0 {
            Self::Aligned { start: starts[column] }
        } else if !names_nodes && words[1..].iter().any(|word| OTHER_HEADINGS.contains(word)) {
            Self::Machines
        } else {
            Self::Aligned { start: 0 }
        })
    }

    pub fn is_table(self) -> bool {
        !matches!(self, Self::Plain | Self::OneLine)
    }

    /// Whether this is the header of `earlier` again. kubectl aligns each table by itself.
    pub fn continues(self, earlier: Self) -> bool {
        self == earlier || matches!((self, earlier), (Self::Aligned { .. }, Self::Aligned { .. }))
    }

    /// Why a word that no node has as its name should not be taken for a node that is gone.
    pub fn doubt(self) -> Option<&'static str> {
        match self {
            Self::OneLine => Some("several words on one line are read only if each is a node"),
            Self::Machines => Some("this table has no NODE column; print it with -o wide"),
            _ => None,
        }
    }

    pub fn nodes_in(self, line: &str) -> Result<Vec<String>, &'static str> {
        let node = match (self, &words(line)[..]) {
            (Self::Pods, _) => return Err("this is a table of pods, not of nodes"),
            (Self::OneLine, all) => return Ok(all.iter().map(ToString::to_string).collect()),
            (Self::Delimited { delimiter, column }, _) => {
                cells(line, delimiter).into_iter().nth(column)
            }
            (Self::Aligned { start: 0 } | Self::Machines, [name, ..]) | (Self::Plain, [name]) => {
                Some((*name).to_owned())
            }
            (Self::Aligned { start }, _) => {
                aligned_cells(line).find(|(at, _)| *at == start).map(|(_, cell)| cell.to_owned())
            }
            (Self::Plain, [name, status, ..]) if STATUSES.contains(status) => {
                Some((*name).to_owned())
            }
            _ => return Err("write one node to a line, or a table with a column headed NAME"),
        };
        let node = node.filter(|node| !node.is_empty() && node != "<none>");
        Ok(vec![node.ok_or("its node column is empty")?])
    }
}

/// The words before any comment.
pub fn words(line: &str) -> Vec<&str> {
    let content = line.split('#').next().unwrap_or_default();
    let words = content.split(|c: char| c.is_whitespace() || DELIMITERS.contains(&c));
    words.map(unwrapped).filter(|word| !word.is_empty()).collect()
}

fn cells(line: &str, delimiter: char) -> Vec<String> {
    // A quote opens a cell only as its first character.
    let line =
        line.trim_start_matches(' ').replace(&format!("{delimiter} \""), &format!("{delimiter}\""));
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader.has_headers(false).delimiter(delimiter as u8).from_reader(line.as_bytes());
    let record = reader.into_records().flatten().next().unwrap_or_default();
    record.iter().map(|cell| unwrapped(cell).to_owned()).collect()
}

/// Each cell, with the position where it starts. kubectl puts at least two spaces between cells.
fn aligned_cells(line: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut next = 0;
    line.split("  ").filter_map(move |part| {
        let start = next + usize::from(part.starts_with(' '));
        next += part.chars().count() + 2;
        Some((start, unwrapped(part))).filter(|(_, cell)| !cell.is_empty())
    })
}

fn unwrapped(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"'\u{feff}\u{200b}".contains(c))
}

fn node_column(headings: &[impl AsRef<str>]) -> Option<usize> {
    let headings: Vec<_> = headings.iter().map(|heading| simplified(heading.as_ref())).collect();
    HEADINGS.iter().find_map(|group| headings.iter().position(|text| group.contains(&&**text)))
}

fn simplified(heading: &str) -> String {
    heading.to_ascii_lowercase().replace([' ', '-', '_', ':'], "")
}
