//! Reads a list by the nodes that its cells name. What it cannot be sure of, it refuses by row.

mod rows;

use std::collections::HashMap;
use std::net::IpAddr;

pub use self::rows::{Row, read};
use self::rows::{cells, uncommented, words};
use crate::args::target::Target;
use crate::cluster::nodes::Directory;
use crate::terminal::exit::Usage;

/// Headings of a column that may name the node, in lower case and without punctuation.
const HEADINGS: &str = "name names node nodes nodename hostname id instance instanceid \
    providerid privatedns privatednsname";
/// What follows the name in `kubectl get nodes --no-headers`.
const STATUSES: [&str; 3] = ["Ready", "NotReady", "Unknown"];

#[derive(Default)]
pub struct List<'a> {
    /// Each is a node, or is written as one and stands where the nodes do.
    pub listed: Vec<(&'a Row, Target)>,
    pub left_out: Vec<&'a Row>,
}

/// A row's number of cells, and whether only single spaces are between them.
type Shape = (usize, bool);

struct Reader<'a> {
    directory: &'a Directory<'a>,
    /// The columns with one of the [`HEADINGS`].
    headers: HashMap<Shape, Vec<usize>>,
    /// Where a row has named its node.
    columns: HashMap<Shape, usize>,
}

pub fn nodes_in<'a>(rows: &'a [Row], directory: &Directory) -> Result<List<'a>, Usage> {
    let mut reader = Reader { directory, headers: HashMap::new(), columns: HashMap::new() };
    // As `-o jsonpath` prints them.
    if let [row] = rows
        && let Some(all) = reader.all_nodes(&words(uncommented(&row.text)))
    {
        let listed = all.into_iter().map(|target| (row, target)).collect();
        return Ok(List { listed, left_out: Vec::new() });
    }
    let refuse = |row: &Row, why| Usage(format!("{row}: {why}; nothing was changed"));
    let named = rows.iter().map(|row| reader.node_in(&row.text).map_err(|why| refuse(row, why)));
    let named = named.collect::<Result<Vec<_>, _>>()?;
    let names_none = named.iter().all(Option::is_none);
    let mut list = List::default();
    for (row, node) in rows.iter().zip(named) {
        match node.map(Ok).or_else(|| reader.missing_in(&row.text)) {
            Some(Ok(target)) => list.listed.push((row, target)),
            Some(Err(why)) if !names_none => return Err(refuse(row, why.into())),
            _ => list.left_out.push(row),
        }
    }
    if names_none && let Some(first) = rows.first() {
        let example = match list.listed.first() {
            Some((row, target)) => format!("{}: {}", row.place, directory.not_found(target)),
            None => first.to_string(),
        };
        return Err(Usage(format!(
            "the list has no name or provider ID of a node of this cluster ({example}); \
             nothing was changed"
        )));
    }
    Ok(list)
}

impl Reader<'_> {
    fn find(&self, cell: &str) -> anyhow::Result<Option<Target>> {
        let Ok(target) = Target::parse(uncommented(cell)) else { return Ok(None) };
        Ok(self.directory.find(&target)?.map(|node| Target::Name(node.metadata.name.clone())))
    }

    fn all_nodes(&self, words: &[&str]) -> Option<Vec<Target>> {
        words.iter().map(|word| self.find(word).ok()?).collect()
    }

    fn split<'t>(&self, text: &'t str) -> (Vec<&'t str>, Shape) {
        // In a table, `#` may be part of a cell.
        let is_table = Some(cells(text).len())
            .is_some_and(|count| count > 1 && self.headers.contains_key(&(count, false)));
        let text = if is_table { text } else { uncommented(text) };
        let (cells, words) = (cells(text), words(text));
        let is_spaced = matches!(cells[..], [only] if words.len() > 1 && !is_heading(only));
        let cells = if is_spaced { words } else { cells };
        let shape = (cells.len(), is_spaced);
        (cells, shape)
    }

    fn node_in(&mut self, text: &str) -> Result<Option<Target>, String> {
        let (cells, shape @ (_, is_spaced)) = self.split(text);
        // The rest of such a cell would otherwise be read as more nodes.
        if uncommented(text).matches('"').count() % 2 == 1 && text.matches('"').count() % 2 == 1 {
            return Err("its quote is not closed on the same line".into());
        }
        let mut named = Vec::new();
        for (column, cell) in cells.iter().enumerate() {
            match self.find(cell) {
                // A count in a table is not meant as the number of a machine.
                Err(_) if cells.len() > 1 && cell.parse::<u64>().is_ok() => {}
                found => named.extend(found.map_err(|e| e.to_string())?.map(|node| (column, node))),
            }
        }
        let Some((column, node)) = named.pop() else {
            return self.learn_from(&cells, shape).map(|()| None);
        };
        if let Some((_, other)) = named.iter().find(|(_, other)| *other != node) {
            return Err(format!("it names two nodes, {other} and {node}; write one to a row"));
        }
        let columns: Vec<_> = named.iter().map(|(column, _)| *column).chain([column]).collect();
        let is_in_place = if let Some(headed) = self.headers.get(&shape) {
            headed.iter().any(|headed| columns.contains(headed))
        } else {
            let has_header = self.headers.keys().any(|(count, _)| *count > 1);
            let has_status = |cell: &&str| STATUSES.contains(cell);
            !is_spaced || (columns[0] == 0 && (has_header || cells.iter().any(has_status)))
        };
        if !is_in_place {
            return Err(format!(
                "it mentions node {node}, but not alone or in a column headed NAME or NODE"
            ));
        }
        self.columns.insert(shape, column);
        Ok(Some(node))
    }

    /// Takes in a row that names no node, which may be a header.
    fn learn_from(&mut self, cells: &[&str], (_, is_spaced): Shape) -> Result<(), String> {
        if cells.contains(&"RESTARTS") {
            return Err("this is a table of pods, not of nodes".into());
        }
        if matches!(cells, [only] if only.parse::<IpAddr>().is_ok()) {
            return Err("that is an IP address; list the nodes' names or provider IDs".into());
        }
        // Padding with tabs makes empty cells, so only a row with none is known to line up.
        let headings: Vec<_> = cells.iter().filter(|cell| !cell.is_empty()).collect();
        let headed: Vec<_> = (0..headings.len()).filter(|at| is_heading(headings[*at])).collect();
        if !headed.is_empty() && !cells.iter().any(|cell| has_digit(cell)) {
            self.headers.entry((headings.len(), is_spaced)).or_insert(headed);
        }
        Ok(())
    }

    /// What a row has where the others have their node, unless that is a word such as "Total".
    fn missing_in(&self, text: &str) -> Option<Result<Target, &'static str>> {
        let (cells, shape) = self.split(text);
        let cell = match cells.iter().filter(|cell| !cell.is_empty()).collect::<Vec<_>>()[..] {
            [only] => only,
            _ => cells.get(*self.columns.get(&shape)?)?,
        };
        let is_like_a_name = cell.contains(char::is_alphabetic)
            && (has_digit(cell) || !cell.contains(char::is_uppercase))
            && !(is_heading(cell) || *cell == "total");
        let target = Target::parse(uncommented(cell));
        let is_garbled = has_digit(cell) && !cell.contains(' ');
        (is_like_a_name && (target.is_ok() || is_garbled)).then_some(target)
    }
}

fn is_heading(cell: &str) -> bool {
    let cell = cell.to_ascii_lowercase().replace([' ', '-', '_', ':'], "");
    HEADINGS.split(' ').any(|heading| heading == cell)
}

fn has_digit(cell: &str) -> bool {
    cell.contains(|c: char| c.is_ascii_digit())
}

#[cfg(test)]
mod tests;
