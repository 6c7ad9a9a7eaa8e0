//! How many pods each service has serving. No I/O.

use std::collections::{HashMap, HashSet};

use super::{Figures, count};

/// A pod of a service that has not ended.
pub struct Member<'a> {
    pub name: &'a str,
    pub app: &'a str,
    pub serves: bool,
    pub is_handed_over: bool,
}

#[derive(Default)]
pub struct Services {
    all: HashMap<String, Service>,
    handed_over: HashSet<String>,
}

#[derive(Default)]
struct Service {
    /// The pods that it began with.
    strength: u32,
    is_down: bool,
    /// Since when it has had them all, not counting any that is handed over.
    whole_since: Option<f64>,
}

impl Services {
    pub fn down(&self) -> u32 {
        count(self.all.values().filter(|it| it.is_down))
    }

    /// A pod that was handed over.
    pub fn evicted(&self, app: &str, now: f64, figures: &mut Figures) {
        if let Some(since) = self.all.get(app).and_then(|it| it.whole_since) {
            figures.pods_replaced += 1;
            figures.longest_overlap = figures.longest_overlap.max(now - since);
        }
    }

    /// After each change. With `is_start`, it was there before the watch began.
    pub fn take_stock<'a>(
        &mut self,
        pods: impl Iterator<Item = Member<'a>>,
        is_start: bool,
        now: f64,
        figures: &mut Figures,
    ) {
        let mut counts = HashMap::<_, [u32; 3]>::new();
        for Member { name, app, serves, is_handed_over } in pods {
            let [all, serving, own] = counts.entry(app).or_default();
            (*all, *serving, *own) = (
                *all + 1,
                *serving + u32::from(serves),
                *own + u32::from(serves && !is_handed_over),
            );
            self.handed_over.extend(is_handed_over.then(|| name.to_owned()));
            if is_start {
                self.all.entry(app.to_owned()).or_default().strength = *serving;
            }
        }
        (figures.pods_handed_over, figures.pods_left_over) = (count(&self.handed_over), 0);
        for (app, service) in &mut self.all {
            let [all, serving, own] = counts.get(&**app).copied().unwrap_or_default();
            figures.most_down = figures.most_down.max(service.strength.saturating_sub(serving));
            figures.pods_left_over += all.saturating_sub(service.strength);
            figures.outages += u32::from(serving == 0 && !service.is_down);
            service.is_down = serving == 0;
            service.whole_since =
                (own >= service.strength).then(|| service.whole_since.unwrap_or(now));
        }
    }
}
