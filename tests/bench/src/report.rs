//! The table: a row for each figure, a column for each cluster size.

use std::fmt;

use lastcall_tests::markdown_table;

use crate::contenders::Contender;
use crate::samples::figure;

#[derive(Default)]
pub struct Report {
    sizes: Vec<usize>,
    rows: Vec<Row>,
    /// The median bind, in milliseconds, by contender and cluster size.
    pub latencies: Vec<(Contender, usize, f64)>,
}

struct Row {
    label: String,
    cells: Vec<String>,
    target: Option<Target>,
    missed: bool,
}

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    Below(f64),
}

impl Report {
    pub fn begin_column(&mut self, size: usize) {
        self.sizes.push(size);
    }

    pub fn note(&mut self, label: &str, cell: String) {
        self.set(label, cell);
    }

    pub fn judge(&mut self, label: &str, value: f64, target: Target) {
        let met = match target {
            Target::AtMost(bound) => value <= bound,
            Target::AtLeast(bound) => value >= bound,
            Target::Below(bound) => value < bound,
        };
        let row = self.set(label, figure(value));
        row.target = Some(target);
        row.missed |= !met;
    }

    pub fn misses(&self) -> usize {
        self.rows.iter().filter(|row| row.missed).count()
    }

    fn set(&mut self, label: &str, cell: String) -> &mut Row {
        let index = self.rows.iter().position(|row| row.label == label).unwrap_or_else(|| {
            self.rows.push(Row {
                label: label.to_owned(),
                cells: Vec::new(),
                target: None,
                missed: false,
            });
            self.rows.len() - 1
        });
        let row = &mut self.rows[index];
        row.cells.resize(self.sizes.len() - 1, String::new());
        row.cells.push(cell);
        row
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = self.sizes.iter().map(|size| format!("{size} nodes"));
        let heading =
            [String::new()].into_iter().chain(sizes).chain(["target".to_owned()]).collect();
        let mut lines: Vec<Vec<String>> = vec![heading];
        for row in &self.rows {
            let outcome = if row.missed { "MISSED" } else { "met" };
            let target = match row.target {
                Some(Target::AtMost(bound)) => format!("≤ {bound}: {outcome}"),
                Some(Target::AtLeast(bound)) => format!("≥ {bound}: {outcome}"),
                Some(Target::Below(bound)) => format!("< {bound}: {outcome}"),
                None => String::new(),
            };
            let mut line = [std::slice::from_ref(&row.label), &row.cells].concat();
            line.resize(self.sizes.len() + 1, String::new());
            line.push(target);
            lines.push(line);
        }
        f.write_str(&markdown_table(lines))
    }
}

#[test]
fn one_miss_in_a_row_is_a_miss() {
    let mut report = Report::default();
    for (size, ratio) in [(100, 1.2), (1000, 1.0)] {
        report.begin_column(size);
        report.judge("ratio", ratio, Target::AtMost(1.1));
        report.judge("speed", ratio, Target::AtLeast(1.0));
    }
    assert_eq!(report.misses(), 1);
    assert!(
        report.to_string().contains("| ratio | 1.20      | 1.00       | ≤ 1.1: MISSED |"),
        "{report}"
    );
}
