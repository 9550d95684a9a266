//! Chrome's trace event format, which Perfetto opens.

use std::collections::HashSet;
use std::fmt::Write;
use std::time::Duration;

use super::json::{Text, object, text, texts};
use super::tracks::Event;
use crate::profile::Profile;

/// Changes if a field that is written here loses its meaning.
const VERSION: u32 = 1;

fn microseconds(time: Duration) -> String {
    format!("{}.{:03}", time.as_micros(), time.as_nanos() % 1000)
}

/// Spreads a track's events over as few rows as keep them nested. Perfetto drops an event that only overlaps another,
/// as a kernel that starts early does.
fn rows<'a>(events: &[Event<'a>]) -> Vec<Vec<Event<'a>>> {
    let mut rows: Vec<(Vec<Duration>, Vec<Event<'a>>)> = Vec::new();
    for &event in events {
        let (start, duration) = event.times();
        let fits = |(open, _): &mut (Vec<Duration>, _)| {
            while open.pop_if(|end| *end <= start).is_some() {}
            open.last().is_none_or(|&end| start + duration <= end)
        };
        let row = rows.iter_mut().position(fits).unwrap_or(rows.len());
        rows.resize_with(rows.len().max(row + 1), Default::default);
        rows[row].0.push(start + duration);
        rows[row].1.push(event);
    }
    rows.into_iter().map(|(_, events)| events).collect()
}

impl Profile {
    /// The timeline in Chrome's trace event format, which Perfetto opens.
    pub fn chrome_trace(&self) -> String {
        let calls: HashSet<u32> = self.ranges.iter().filter_map(|range| range.correlation).collect();
        let mut unlinked: HashSet<u32> =
            self.activities.iter().filter_map(|it| it.correlation).filter(|call| calls.contains(call)).collect();
        let (mut events, mut tid) = (String::new(), 0);
        let mut add = |phase: char, (pid, tid): (usize, usize), rest: std::fmt::Arguments<'_>| {
            let gap = if events.is_empty() { "" } else { "," };
            let _ = write!(events, "{gap}\n{{\"ph\":\"{phase}\",\"pid\":{pid},\"tid\":{tid},{rest}}}");
        };
        let describe = |what: &str, name: &str, order: usize| {
            [
                format!(r#""{what}_name","args":{{"name":{}}}"#, Text(name)),
                format!(r#""{what}_sort_index","args":{{"sort_index":{order}}}"#),
            ]
        };
        for (group, pid) in self.groups().iter().zip(1..) {
            describe("process", &group.name, pid)
                .iter()
                .for_each(|it| add('M', (pid, 0), format_args!(r#""name":{it}"#)));
            for (track, row) in
                group.tracks.iter().flat_map(|it| rows(&it.events).into_iter().map(move |row| (it, row)))
            {
                tid += 1;
                describe("thread", &track.name, tid)
                    .iter()
                    .for_each(|it| add('M', (pid, tid), format_args!(r#""name":{it}"#)));
                for event in row {
                    let ((category, name), (start, duration)) = (event.label(), event.times());
                    let (name, ts, dur) = (Text(name), microseconds(start), microseconds(duration));
                    let args = object(event.details(self.is_simulated));
                    add(
                        'X',
                        (pid, tid),
                        format_args!(r#""cat":"{category}","name":{name},"ts":{ts},"dur":{dur},"args":{args}"#),
                    );
                    // An arrow from each driver call to the first work that it submitted. The host's group comes first.
                    let (phase, id) = match (event, event.correlation()) {
                        (Event::Host(_), Some(id)) if unlinked.contains(&id) => ('s', id),
                        (Event::Device(_), Some(id)) if unlinked.remove(&id) => ('f', id),
                        _ => continue,
                    };
                    add(
                        phase,
                        (pid, tid),
                        format_args!(r#""cat":"flow","name":"submitted","id":{id},"ts":{ts},"bp":"e""#),
                    );
                }
            }
        }
        let about = object([
            ("mosaic_trace_version", VERSION.to_string()),
            ("device", text(&self.device)),
            ("context", text(&self.context)),
            ("simulated", self.is_simulated.to_string()),
            ("dropped_records", self.dropped_records.to_string()),
            ("dropped_regions", self.dropped_regions.to_string()),
            ("warnings", texts(&self.warnings)),
        ]);
        format!("{{\"displayTimeUnit\":\"ns\",\"otherData\":{about},\"traceEvents\":[{events}\n]}}\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::RegionSpan;

    #[test]
    fn events_that_only_overlap_get_rows_of_their_own() {
        let span = |(start, end): (u64, u64)| RegionSpan {
            name: "".into(),
            block: 0,
            warp: 0,
            per_warpgroup: false,
            multiprocessor: 0,
            start: Duration::from_nanos(start),
            duration: Duration::from_nanos(end - start),
            cycles: 0,
        };
        let spans = [(0, 10), (2, 5), (4, 8), (5, 10), (9, 12), (10, 11)].map(span);
        let rows = rows(&spans.each_ref().map(Event::Region));
        let starts = |row: &Vec<Event<'_>>| row.iter().map(|event| event.times().0.as_nanos()).collect::<Vec<_>>();
        assert_eq!(rows.iter().map(starts).collect::<Vec<_>>(), [vec![0, 2, 5, 10], vec![4, 9]]);
    }
}
