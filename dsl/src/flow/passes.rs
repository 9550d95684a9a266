//! Traces the body of a run-time loop until two passes agree.
//!
//! The first pass shows which places the body overwrites, and the next reads them as values that the loop carries.
//! Passes that differ for any other reason show that the body changes comptime state, of which the kernel would
//! silently repeat one round.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::ir::Value;
use crate::ir::trace::{Node, Region, Trace};

/// A place that one pass has overwritten.
struct Carried {
    /// What it held before the loop.
    initial: usize,
    /// The handle that it holds after that pass, and the handle's value in that pass.
    last: (usize, usize),
    /// Its value at the start of that pass, if the pass before had left it a handle.
    at_start: Option<usize>,
}

pub(super) struct Passes {
    /// How many shared tensors and parameters the kernel had before the loop.
    declared: [usize; 2],
    is_inside_a_repeat: bool,
    /// The first value of this pass.
    first_value: usize,
    /// By address.
    places: BTreeMap<usize, Carried>,
    /// The previous pass's outline, and its numbers of places that are carried and that are overwritten.
    previous: Option<(u64, [usize; 2])>,
    /// Each handle that outlives the loop, with its slot.
    results: Vec<(usize, usize)>,
}

impl Passes {
    pub fn new(trace: &Trace) -> Self {
        Self {
            declared: [trace.shared.len(), trace.params.len()],
            is_inside_a_repeat: trace.retracing,
            first_value: 0,
            places: BTreeMap::new(),
            previous: None,
            results: Vec::new(),
        }
    }

    /// Opens the body's region.
    pub fn begin(&mut self, trace: &mut Trace) {
        trace.shared.truncate(self.declared[0]);
        trace.params.truncate(self.declared[1]);
        trace.retracing |= self.previous.is_some();
        trace.open_region();
        self.first_value = trace.values.len();
        for place in self.places.values_mut() {
            let (handle, region) = (place.last.0, trace.region());
            let value = trace.define(trace.values[handle].ty.clone()).id;
            trace.writes.entry(handle).and_modify(|write| write.values.push((region, value)));
            place.at_start = Some(value);
        }
    }

    /// Closes the body's region, and gives it unless it is to be traced again.
    pub fn end(&mut self, trace: &mut Trace, depth: usize) -> Option<Region> {
        let mut body = trace.close_region(depth);
        let mut outline = Outline::new(trace, self.first_value, &body);
        outline.region(&body);
        let (hash, used) = (outline.hasher.finish(), outline.values);
        let stale = self.collect(trace, body.id);
        let counts = [self.places.values().filter(|place| place.at_start.is_some()).count(), self.places.len()];
        let (agrees, has_news) = match self.previous.replace((hash, counts)) {
            // The first pass of the loop around this one has checked it.
            None => (self.is_inside_a_repeat && self.places.is_empty(), true),
            Some((before, known)) => (before == hash, counts[0] > known[0] || counts[1] > known[1]),
        };
        let has_lost_a_place = stale.iter().any(|value| used.contains_key(value));
        if has_lost_a_place || !(agrees || (has_news && trace.values.len() < MAX_VALUES)) {
            trace.fail(
                "the body of this run-time loop changes something that is comptime, such as a `Cell` \
                 or an iterator; keep that state in a `let mut` or a `Var`",
            );
        }
        if !agrees && trace.error.is_none() {
            return None;
        }
        trace.retracing = self.is_inside_a_repeat;
        self.carry(trace, &mut body);
        Some(body)
    }

    /// Replaces `places` with those of this pass. Gives the starting value of each that it has not overwritten again.
    fn collect(&mut self, trace: &mut Trace, body: usize) -> Vec<usize> {
        let mut earlier = std::mem::take(&mut self.places);
        let mut latest = BTreeMap::new();
        for (handle, value) in trace.take_writes(body) {
            trace.writes.entry(handle).and_modify(|write| {
                // Only a handle that is carried has a meaning after the loop.
                write.otherwise = value;
                latest.insert(write.address, (handle, value));
            });
        }
        for (address, last) in latest {
            let mut first = last.0;
            while let Some(write) =
                trace.writes.get(&first).filter(|it| first >= self.first_value && it.address == address)
            {
                first = write.previous;
            }
            let place = match earlier.get(&address).is_some_and(|place| place.last.0 == first) {
                true => earlier.remove(&address).map(|place| Carried { last, ..place }),
                false => None,
            };
            self.places.insert(address, place.unwrap_or(Carried { initial: first, last, at_start: None }));
        }
        earlier.into_values().filter_map(|place| place.at_start).collect()
    }

    /// Gives a slot to each place that outlives a round. The others were made in the body.
    fn carry(&mut self, trace: &mut Trace, body: &mut Region) {
        for &Carried { initial, last: (handle, value), at_start } in self.places.values() {
            let Some(result) = at_start else { continue };
            let slot = trace.slot_in(trace.region(), trace.values[handle].ty.clone());
            trace.set(slot, Value { trace: trace.id, id: initial });
            body.nodes.insert(0, (Node::Get { result, slot }, trace.at));
            body.nodes.push((Node::Set { slot, value }, trace.at));
            trace.writes.entry(handle).and_modify(|write| write.otherwise = initial);
            self.results.push((handle, slot));
        }
    }

    /// Records the loop.
    pub fn finish(&mut self, trace: &mut Trace, node: Node) {
        trace.push(node);
        self.results.drain(..).for_each(|(handle, slot)| trace.join_write(handle, slot));
    }
}

/// A body that overwrites more places in every pass would never agree with itself.
const MAX_VALUES: usize = 1 << 24;

/// A hash of a body, in which its own values and slots count only by the order in which they appear.
struct Outline<'a> {
    trace: &'a Trace,
    first_value: usize,
    body: usize,
    values: HashMap<usize, usize>,
    slots: HashMap<usize, usize>,
    hasher: DefaultHasher,
}

fn renumbered(numbers: &mut HashMap<usize, usize>, id: usize, is_own: bool) -> (bool, usize) {
    let next = numbers.len();
    (is_own, if is_own { *numbers.entry(id).or_insert(next) } else { id })
}

impl<'a> Outline<'a> {
    fn new(trace: &'a Trace, first_value: usize, body: &Region) -> Self {
        let (values, slots, hasher) = Default::default();
        Self { trace, first_value, body: body.id, values, slots, hasher }
    }

    fn region(&mut self, region: &Region) {
        // What a borrow writes back is not known yet.
        for (node, _) in region.nodes.iter().filter(|(node, _)| !matches!(node, Node::WriteBack(_))) {
            std::mem::discriminant(node).hash(&mut self.hasher);
            if let Node::Op { name, attributes, .. } = node {
                (name, attributes).hash(&mut self.hasher);
            }
            for id in node.results().iter().chain(node.operands()).copied() {
                let ty = self.trace.values.get(id).map(|info| &info.ty);
                (renumbered(&mut self.values, id, id >= self.first_value), ty).hash(&mut self.hasher);
            }
            if let Some(slot) = node.slot() {
                let is_own = self.trace.slots.get(slot).is_some_and(|info| info.region >= self.body);
                renumbered(&mut self.slots, slot, is_own).hash(&mut self.hasher);
            }
            node.regions().iter().for_each(|inner| self.region(inner));
        }
        region.arguments.iter().for_each(|&id| renumbered(&mut self.values, id, true).hash(&mut self.hasher));
        self.hasher.write_u8(u8::MAX);
    }
}
