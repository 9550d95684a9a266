//! Whether a kernel can reach the memory of a memref.

use std::collections::{HashMap, HashSet};
use std::iter::successors;

use super::Tried;
use crate::describe::is_entry;
use crate::ir::{Op, Symbols, Value};
use crate::linalg::memrefs::root;
use crate::tiles::flow;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    /// A number or a tensor.
    Nowhere,
    /// A kernel can reach it, and perhaps the host.
    Shared,
    /// Only a kernel can.
    Device,
    /// A whole allocation or global of the host's, which can be copied to the GPU and back.
    Host,
}

pub(super) struct Memories {
    symbols: Symbols,
    /// The ops that name each function.
    uses: HashMap<String, Vec<Op>>,
    sources: HashMap<Value, Vec<Value>>,
    /// For each allocation, the ops that register all of it. It has none if one unregisters it.
    registrations: HashMap<Value, Vec<Op>>,
}

fn is_hosts(op: Op) -> bool {
    matches!(op.name(), "memref.alloc" | "memref.alloca" | "memref.get_global")
}

fn place_of(origin: Value) -> Place {
    let is_private = origin.definer().is_some_and(|op| op.name() == "gpu.alloc" && !op.has_attr("hostShared"));
    if is_private { Place::Device } else { Place::Shared }
}

fn comes_before(first: Op, second: Op) -> bool {
    second.within(first.block()).is_some_and(|second| successors(first.next(), |op| op.next()).any(|op| op == second))
}

impl Memories {
    pub fn new(module: Op) -> Self {
        let (functions, mut uses) = (module.children_named("func.func"), HashMap::<_, Vec<Op>>::new());
        let ops: Vec<Op> = functions.iter().flat_map(|function| function.walk()).collect();
        let host = module.children().into_iter().filter(|op| op.name() != "gpu.module");
        host.flat_map(Op::references).for_each(|(op, name)| uses.entry(name).or_default().push(op));
        let mut registrations = HashMap::<_, Vec<Op>>::new();
        let uncast = |it: &Value| it.definer().filter(|op| op.name() == "memref.cast").map(|op| op.operand(0));
        for &op in ops.iter().filter(|op| op.name() == "gpu.host_register") {
            let whole = successors(Some(op.operand(0)), uncast).last();
            whole.into_iter().for_each(|whole| registrations.entry(whole).or_default().push(op));
        }
        for op in ops.iter().filter(|op| op.name() == "gpu.host_unregister") {
            registrations.entry(root(op.operand(0))).or_default().clear();
        }
        Self { symbols: Symbols::new(&functions), uses, sources: flow::sources(&ops), registrations }
    }

    /// The places of the values that a loop takes. Unless it `is_meant` for the GPU, some of its memory must be there.
    pub fn places(&self, values: &[Value], op: Op, is_meant: bool) -> Tried<Vec<Place>> {
        let refusal = |value: Value| {
            let origin =
                value.definer().map_or("a memref".to_owned(), |it| format!("the `{}`{}", it.name(), it.on_line()));
            format!("{origin} may be the host's memory; use `gpu.alloc`, `gpu.host_register` or an entry's argument")
        };
        let place = |&value: &Value| {
            let ty = value.ty();
            let can_be_copied = value.definer().is_some_and(is_hosts) && ty.has_identity_layout();
            match self.origins(value, op).and_then(|all| all.into_iter().map(place_of).min()) {
                _ if !ty.is_memref() && !ty.is_unranked_memref() => Ok(Place::Nowhere),
                Some(place) if matches!(ty.address_space(), Some(0 | 1)) => Ok(place),
                _ if can_be_copied && ty.address_space() == Some(0) => Ok(Place::Host),
                _ => Err(refusal(value)),
            }
        };
        let places: Vec<Place> = values.iter().map(place).collect::<Tried<_>>()?;
        let is_on_gpu = |(value, place): (&Value, &Place)| {
            matches!(place, Place::Shared | Place::Device) || self.registrations.contains_key(value)
        };
        match places.iter().position(|&place| place == Place::Host) {
            Some(at) if !is_meant && !values.iter().zip(&places).any(is_on_gpu) => Err(refusal(values[at])),
            _ => Ok(places),
        }
    }

    /// The pairs of these memrefs that may be one allocation, and that the host can surely reach.
    pub fn twins(&self, values: &[Value], op: Op) -> Vec<[usize; 2]> {
        let is_hosts_too = |origin: &Value| origin.definer().is_some() && place_of(*origin) == Place::Shared;
        let origins = |&value: &Value| {
            self.origins(value, op).filter(|all| value.ty().is_memref() && all.iter().all(is_hosts_too))
        };
        let origins: Vec<Vec<Value>> = values.iter().map(|it| origins(it).unwrap_or_default()).collect();
        let pairs = (0..values.len()).flat_map(|second| (0..second).map(move |first| [first, second]));
        pairs.filter(|&[first, second]| origins[first].iter().any(|it| origins[second].contains(it))).collect()
    }

    /// The allocations and the entries' arguments that a memref may be, if a kernel can reach them all while `op` runs.
    fn origins(&self, memref: Value, op: Op) -> Option<Vec<Value>> {
        let (mut open, mut seen, mut found) = (vec![(memref, op)], HashSet::new(), Vec::new());
        while let Some((value, at)) = open.pop() {
            let value = root(value);
            if !seen.insert((value, at)) {
                continue;
            } else if let Some(sources) = self.sources.get(&value) {
                open.extend(sources.iter().map(|&source| (source, at)));
                continue;
            }
            let Some(maker) = value.definer() else {
                let (block, function) = (value.owner()?, value.owner()?.parent()?);
                let position = block.arguments().iter().position(|&it| it == value)?;
                (function.name() == "func.func" && function.body() == Some(block)).then_some(())?;
                for &call in self.uses.get(&function.symbol()).into_iter().flatten() {
                    open.push(((call.name() == "func.call").then(|| call.operand(position))?, call));
                }
                found.extend(is_entry(function).then_some(value));
                continue;
            };
            match maker.name() {
                "gpu.alloc" | "bufferization.to_buffer" => found.push(value),
                "arith.select" => open.extend([1, 2].map(|side| (maker.operand(side), at))),
                "func.call" => {
                    let callee = self.symbols.get(&maker.callee()?).filter(|it| it.body().is_some())?;
                    let position = maker.results().iter().position(|&it| it == value)?;
                    open.extend(callee.walk_named("func.return").into_iter().map(|it| (it.operand(position), it)));
                }
                _ if self.registrations.get(&value)?.iter().any(|&it| comes_before(it, at)) => found.push(value),
                _ => return None,
            }
        }
        Some(found)
    }
}
