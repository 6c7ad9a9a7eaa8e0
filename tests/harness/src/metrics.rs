//! A scrape in the Prometheus text format.

/// What a replica exported at one moment.
#[derive(Clone, Debug)]
pub struct Metrics {
    /// The page as it was served.
    pub text: String,
}

impl Metrics {
    /// The sum of the metric's samples. Panics if it has none, so a misspelt name cannot pass.
    pub fn value(&self, name: &str) -> f64 {
        assert!(self.samples(name).next().is_some(), "{name} is not among:\n{}", self.text);
        self.sum(name, &[])
    }

    /// The sum of the samples that have all these labels, which is 0 if none has.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let has = |present: &str, (key, value): &(&str, &str)| {
            present.split(',').any(|label| label == format!("{key}=\"{value}\""))
        };
        self.samples(name)
            .filter(|(present, _)| labels.iter().all(|label| has(present, label)))
            .fold(0.0, |sum, (_, value)| sum + value)
    }

    /// [`Metrics::sum`] as a whole number, for comparing counters and most gauges.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
    pub fn count(&self, name: &str, labels: &[(&str, &str)]) -> u64 {
        self.sum(name, labels).round() as u64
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
        assert_eq!(metrics.count("a", &[("x", "1"), ("y", "3")]), 0);
    }
}
