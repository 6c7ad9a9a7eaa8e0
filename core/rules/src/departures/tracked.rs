//! What one replica knows of one pod on a departing node.

use std::sync::Arc;

use jiff::Timestamp;

use super::departure::Departure;
use super::fate::{EndedBy, PodOutcome};
use super::outlook::Outlook;
use super::plan::Resident;
use super::story::{Hold, Story};
use crate::config::{Config, Namespace};
use crate::pods::Pod;

/// What a plan rests on besides the pods.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub config: &'a Config,
    pub departure: &'a Departure,
    pub namespace: &'a dyn Fn(&Pod) -> Namespace,
    pub now: Timestamp,
}

#[derive(Debug)]
pub struct News {
    pub pod: Arc<Pod>,
    pub story: Story,
    /// With `None`, a gate waits for it.
    pub outcome: Option<PodOutcome>,
    pub ended_by: Option<EndedBy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    Listed,
    /// In an earlier list than the one under way.
    Earlier,
    /// Only by a review or a read, at this time.
    InReview(Timestamp),
}

#[derive(Debug)]
pub struct Tracked {
    pub pod: Arc<Pod>,
    pub seen: Seen,
    pub story: Option<Box<Story>>,
    /// When lastcall's first eviction was answered.
    pub tried: Option<Timestamp>,
    /// The far future while one is under way.
    pub next_try: Option<Timestamp>,
    /// When anyone else first asked for its eviction.
    pub asked: Option<Timestamp>,
}

impl Tracked {
    pub fn new(pod: Arc<Pod>, seen: Seen) -> Self {
        Self { pod, seen, story: None, tried: None, next_try: None, asked: None }
    }

    pub fn resident<'a>(this: Option<&Self>, pod: &'a Pod, context: Context<'_>) -> Resident<'a> {
        let (asked, tried) = this.map(|it| (it.asked, it.tried)).unwrap_or_default();
        Resident { pod, namespace: (context.namespace)(pod), asked, tried }
    }

    pub fn is_watched(&self) -> bool {
        !matches!(self.seen, Seen::InReview(_))
    }

    fn story(&mut self, context: Context<'_>) -> &mut Story {
        let Context { config, departure, now, .. } = context;
        self.story.get_or_insert_with(|| Story::begin(config, departure, &self.pod, now).into())
    }

    pub fn end(&mut self, outcome: PodOutcome) -> Option<News> {
        let (pod, story) = (Arc::clone(&self.pod), *self.story.take()?);
        // Otherwise nothing happened that lastcall had a part in.
        let is_ours = outcome == PodOutcome::Evicted || story.hold.is_some();
        is_ours.then_some(News { pod, story, outcome: Some(outcome), ended_by: None })
    }

    /// It went while no watch looked.
    pub fn end_unseen(&mut self) -> Option<News> {
        let was_allowed = self.story.as_ref()?.allowed.is_some();
        self.end(if was_allowed { PodOutcome::Evicted } else { PodOutcome::Unknown })
    }

    pub fn hold(&mut self, context: Context<'_>, hold: Hold, until: Timestamp) -> Option<News> {
        let pod = Arc::clone(&self.pod);
        let story = self.story(context);
        let is_news = story.hold(hold, until, context.now);
        is_news.then(|| News { pod, story: story.clone(), outcome: None, ended_by: None })
    }

    pub fn note_eviction(&mut self, context: Context<'_>, outlook: Outlook) -> &mut Story {
        let story = self.story(context);
        if let (Outlook::Evicted(eviction), None) = (outlook, story.prediction) {
            story.by_lastcall |= eviction.by_lastcall;
            story.until = eviction.after.map(|wait| wait.until).or(story.until);
        }
        story
    }
}
