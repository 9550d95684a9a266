//! One page that holds the timeline, the tables and the script that shows them.

#[cfg(test)]
mod tests;

use std::collections::HashMap;

use super::json::{list, object, text, texts};
use super::tables::Table;
use super::tracks::{Event, Group};
use crate::profile::Profile;
use crate::profile::summary::entry;

/// What many events have in common, in JSON: the category, the name and the details.
type Kinds = (Vec<String>, HashMap<String, usize>);

impl Profile {
    /// A page with a zoomable timeline and the tables. It needs no other file, and no network.
    pub fn html(&self) -> String {
        let mut kinds = Kinds::default();
        let groups: Vec<String> = self.groups().iter().map(|group| self.group_json(group, &mut kinds)).collect();
        let table = |table: &Table| {
            object([
                ("title", text(table.title)),
                ("columns", texts(&table.columns)),
                ("names", table.names.to_string()),
                ("rows", list(table.rows.iter().map(texts))),
            ])
        };
        let data = object([
            ("heading", text(&self.heading())),
            ("simulated", self.is_simulated.to_string()),
            ("warnings", texts(&self.warnings)),
            ("tables", list(self.tables().iter().map(table))),
            ("kinds", list(kinds.0)),
            ("groups", list(groups)),
        ]);
        let (style, script) = (include_str!("page.css"), concat!(include_str!("timeline.js"), include_str!("page.js")));
        format!(include_str!("page.html"), style = style, data = data, script = script)
    }

    /// Each event is four numbers: the nanoseconds since the last one's start, its duration, its kind, and its cycles
    /// or its correlation.
    fn group_json(&self, group: &Group<'_>, kinds: &mut Kinds) -> String {
        // Each compile has threads of its own, so those of one name share a track.
        let is_host = group.tracks.iter().any(|track| matches!(track.events.first(), Some(Event::Host(_))));
        let mut tracks = Default::default();
        for (index, track) in group.tracks.iter().enumerate() {
            let key = (&track.name, if is_host { 0 } else { index });
            entry(&mut tracks, key, || (&track.name, Vec::<Event<'_>>::new())).1.extend(&track.events);
        }
        let track = |(name, mut events): (&String, Vec<Event<'_>>)| {
            events.sort_by_key(|event| event.times().0);
            let mut last = 0;
            let numbers = events.into_iter().flat_map(|event| {
                let ((category, name), (start, duration)) = (event.label(), event.times());
                let (details, extra) = match event {
                    Event::Region(span) => (vec![("multiprocessor", span.multiprocessor.to_string())], span.cycles),
                    _ => (event.details(self.is_simulated), event.correlation().unwrap_or(0).into()),
                };
                let kind = list([text(category), text(name), object(details)]);
                entry(kinds, kind.clone(), || kind.clone());
                let since = start.as_nanos() - std::mem::replace(&mut last, start.as_nanos());
                [since, duration.as_nanos(), kinds.1[&kind] as u128, extra.into()]
            });
            object([("name", text(name)), ("events", list(numbers))])
        };
        object([("name", text(&group.name)), ("tracks", list(tracks.0.into_iter().map(track)))])
    }
}
