//! Measurements, and their middle and spread.

use std::time::Instant;

#[derive(Clone, Debug, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    /// Awaits `work`, and adds how many milliseconds it took.
    pub async fn time<T>(&mut self, work: impl Future<Output = T>) -> T {
        let began = Instant::now();
        let result = work.await;
        self.0.push(began.elapsed().as_secs_f64() * 1000.0);
        result
    }

    /// By nearest rank.
    pub fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() * percent).div_ceil(100).max(1) - 1]
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    pub fn max(&self) -> f64 {
        self.percentile(100)
    }

    /// The median, with the lowest and the highest.
    pub fn with_range(&self) -> String {
        format!("{} ({}–{})", figure(self.median()), figure(self.percentile(0)), figure(self.max()))
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

/// To about three digits.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].into_iter().take_while(|bound| value.abs() < *bound).count();
    format!("{value:.decimals$}")
}

pub fn float(count: usize) -> f64 {
    u32::try_from(count).expect("a small count").into()
}

#[test]
fn percentiles_go_by_nearest_rank() {
    let samples: Samples = (1..=200).rev().map(f64::from).collect();
    assert_eq!(samples.with_range(), "100 (1.00–200)");
    assert_eq!(figure(samples.percentile(99) / 10.0), "19.8");
}
