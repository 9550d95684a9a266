//! A `&mut` to a variable points into a copy, which has to be written back.
//!
//! Rust ends a borrow at its last use, and nothing is called there. So each use of the variable leaves room for the
//! write-back, and when the copy is dropped, each change goes to the first such room that comes after it.

use std::sync::{Arc, OnceLock};

use super::Value;
use super::trace::{Node, Trace};

/// Slots, each with the value that it is set to.
pub(crate) type Sets = Arc<OnceLock<Vec<(usize, usize)>>>;

pub(crate) struct Loan {
    /// The variable's first slot.
    variable: Option<usize>,
    /// The region that it began in, and how many were open around that.
    start: (usize, usize),
    uses: Vec<Use>,
}

struct Use {
    /// The first value that was made after it.
    first_value: usize,
    /// Room in each region that was open, from the loan's own on.
    rooms: Vec<(usize, Sets)>,
    /// What it read from each slot. An assignment has nothing.
    read: Option<Vec<Value>>,
}

impl Trace {
    /// The current region, and how many are open around it.
    pub fn position(&self) -> (usize, usize) {
        (self.region(), self.open.len() - 1)
    }

    /// Starts a loan of the variable with these slots, as of that [position](Trace::position), and gives its number.
    pub fn open_loan(&mut self, slots: &[usize], start: (usize, usize)) -> usize {
        let number = self.loans.last_key_value().map_or(0, |(last, _)| last + 1);
        self.loans.insert(number, Loan { variable: slots.first().copied(), start, uses: Vec::new() });
        number
    }

    fn leave_room(&mut self, loan: &mut Loan) {
        let at = self.at;
        let open = self.open.iter_mut().skip(loan.start.1).map(|(region, _)| {
            let room = Sets::default();
            region.nodes.push((Node::WriteBack(room.clone()), at));
            (region.id, room)
        });
        loan.uses.push(Use { first_value: self.values.len(), rooms: open.collect(), read: None });
    }

    /// Calls `action`, which assigns to the variable with these slots or gives what it read of them.
    pub fn use_variable(
        &mut self,
        slots: &[usize],
        action: impl FnOnce(&mut Self) -> Option<Vec<Value>>,
    ) -> Option<Vec<Value>> {
        let mut loans = std::mem::take(&mut self.loans);
        let mut own: Vec<&mut Loan> =
            loans.values_mut().filter(|loan| loan.variable == slots.first().copied()).collect();
        own.iter_mut().for_each(|loan| self.leave_room(loan));
        let read = action(self);
        own.into_iter().filter_map(|loan| loan.uses.last_mut()).for_each(|last| last.read.clone_from(&read));
        self.loans = loans;
        read
    }

    /// What `id` stood for at `used`, in the first `levels` of its regions, and whether that is its own value.
    fn value_at(&self, mut id: usize, used: &Use, levels: usize, home: usize) -> Option<(usize, bool)> {
        let is_there = |&&(region, value): &&(usize, usize)| {
            value < used.first_value && (region <= home || used.rooms[..levels].iter().any(|room| room.0 == region))
        };
        let mut is_own = true;
        while let Some(write) = self.writes.get(&id) {
            let is_visible = |entry: &&(usize, usize)| is_there(entry) && (entry.0 > home || self.is_open(entry.0));
            if let Some(&(_, value)) = write.values.iter().rfind(is_visible) {
                return Some((value, is_own));
            }
            (id, is_own) = (write.previous, false);
        }
        let region = self.values.get(id)?.region;
        (id < used.first_value && region <= home && self.is_open(region)).then_some((id, is_own))
    }

    /// Ends a loan whose copy held `before` and now holds `after`. Says whether every change has found its place.
    pub fn close_loan(&mut self, number: usize, slots: &[usize], before: &[Value], after: &[Value]) -> bool {
        let Some(mut loan) = self.loans.remove(&number) else { return false };
        if before == after {
            return true;
        }
        if !self.is_open(loan.start.0) || before.len() != after.len() {
            return false;
        }
        self.leave_room(&mut loan);
        let mut sets: Vec<Vec<Vec<(usize, usize)>>> =
            loan.uses.iter().map(|it| vec![Vec::new(); it.rooms.len()]).collect();
        for (index, ((&slot, &old), &new)) in slots.iter().zip(before).zip(after).enumerate() {
            if old == new {
                continue;
            }
            let (expected, given) = (self.type_of(old), self.type_of(new));
            if expected != given {
                self.fail(format!("expected a value of the type {expected}, and got {given}"));
            }
            let value_at = |used: &Use, levels: usize| self.value_at(new.id, used, levels, loan.start.0);
            let is_after = |used: &Use| value_at(used, used.rooms.len()).is_some_and(|(_, is_own)| is_own);
            let Some(first) = loan.uses.iter().position(is_after) else { return false };
            let is_needed = |value: &Value| self.info(*value).is_none_or(|info| info.is_read);
            if loan.uses[..first]
                .iter()
                .any(|it| it.read.as_ref().and_then(|read| read.get(index)).is_none_or(is_needed))
            {
                return false;
            }
            let mut held = old.id;
            for (level, room) in sets[first].iter_mut().enumerate() {
                let Some((value, _)) = value_at(&loan.uses[first], level + 1) else { return false };
                if std::mem::replace(&mut held, value) != value {
                    room.push((slot, value));
                }
            }
        }
        for ((_, room), sets) in loan.uses.iter().flat_map(|used| &used.rooms).zip(sets.into_iter().flatten()) {
            room.get_or_init(|| sets);
        }
        true
    }
}

/// Fails unless the trace is still in `region`, where an element was borrowed that is now to be put back.
pub(crate) fn refuse_jump_since(region: usize, at: super::At) {
    super::with(|trace| {
        if trace.region() != region {
            trace.at = at;
            trace.fail(
                "a thread can jump away while this element is borrowed at a run-time index, and would lose what was \
                 changed in it; end the borrow in a block of its own",
            );
        }
    });
}
