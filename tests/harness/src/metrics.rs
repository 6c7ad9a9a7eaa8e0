//! A scrape in the Prometheus text format.

/// What a replica exported at one moment.
#[derive(Clone, Debug)]
pub struct Metrics {
    /// The page as it was served.
    pub text: String,
}

impl Metrics {
    /// The sum of the metric's samples. Panics if it has none, so a misspelt name cannot pass.
    #[track_caller]
    pub fn value(&self, name: &str) -> f64 {
        self.sum(name, &[])
    }

    /// The sum of the samples that have all these labels. Panics if none has.
    #[track_caller]
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        assert!(self.has(name, labels), "{name} {labels:?} is not among:\n{}", self.text);
        self.matching(name, labels).sum()
    }

    /// [`Metrics::sum`] as a whole number, for comparing counters and most gauges.
    #[track_caller]
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
    pub fn count(&self, name: &str, labels: &[(&str, &str)]) -> u64 {
        self.sum(name, labels).round() as u64
    }

    /// Whether any sample has all these labels.
    pub fn has(&self, name: &str, labels: &[(&str, &str)]) -> bool {
        self.matching(name, labels).next().is_some()
    }

    fn matching(&self, name: &str, labels: &[(&str, &str)]) -> impl Iterator<Item = f64> {
        let has = |present: &str, (key, value): &(&str, &str)| {
            present.split(',').any(|label| label == format!("{key}=\"{value}\""))
        };
        self.samples(name)
            .filter(move |(present, _)| labels.iter().all(|label| has(present, label)))
            .map(|(_, value)| value)
    }

    fn samples(&self, name: &str) -> impl Iterator<Item = (&str, f64)> {
        self.text.lines().filter_map(move |line| {
            let (series, value) = line.rsplit_once(' ')?;
            let (metric, labels) = series.split_once('{').unwrap_or((series, ""));
            (metric == name).then_some((labels.trim_end_matches('}'), value.parse().ok()?))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Metrics;

    #[test]
    fn samples_are_summed_by_exact_name_and_label() {
        let text = "# HELP a 9\na{x=\"1\",y=\"2\"} 3\na{xx=\"1\"} 4\nab 100\n# EOF\n".into();
        let metrics = Metrics { text };

        assert_eq!(metrics.count("a", &[]), 7);
        assert_eq!(metrics.count("a", &[("x", "1")]), 3);
        assert!(!metrics.has("a", &[("x", "1"), ("y", "3")]));
    }

    #[test]
    #[should_panic(expected = "is not among")]
    fn a_series_that_does_not_exist_is_not_zero() {
        Metrics { text: "a{x=\"1\"} 0\n".into() }.count("a", &[("x", "2")]);
    }
}
