//! Works out which threads agree on each value, to refuse a branch or an operand that splits a tile's scope.
//!
//! A value that depends only on the thread's position is evaluated for every thread of the block. So `thread / 128 == 0`
//! and `warp < 4` are both seen to keep warpgroups together, with no rule for either.

use std::collections::HashMap;
use std::rc::Rc;

use mosaic_dialect::{Opcode, Role};

use super::{Launch, flow, int_attr, is_elementwise, scope_of, tile_type};
use crate::Result;
use crate::dialect::Scope;
use crate::ir::{Attr, Op, PREDICATES, Value};

/// The ops of the `index` dialect, and their twins.
const AS_IN_ARITH: &[(&str, &str)] = &[
    ("index.add", "addi"),
    ("index.sub", "subi"),
    ("index.mul", "muli"),
    ("index.divu", "divui"),
    ("index.divs", "divsi"),
    ("index.floordivs", "floordivsi"),
    ("index.remu", "remui"),
    ("index.rems", "remsi"),
    ("index.shl", "shli"),
    ("index.shru", "shrui"),
    ("index.shrs", "shrsi"),
    ("index.and", "andi"),
    ("index.or", "ori"),
    ("index.xor", "xori"),
    ("index.casts", "index_cast"),
    ("index.castu", "index_castui"),
    ("index.cmp", "cmpi"),
];

/// The widest scope within which all threads agree, or `None` if even the lanes of a warp may differ.
type Agreement = Option<Scope>;

#[derive(Clone, PartialEq)]
enum Fact {
    /// The value in each thread.
    Known(Rc<[i64]>),
    Agrees(Agreement),
}

pub(super) struct Uniformity {
    facts: HashMap<Value, Fact>,
    block: Vec<i64>,
    threads: usize,
    /// Those of the scope `block`.
    warps: usize,
}

/// What to call an operand of a tile op that is not a tile.
pub(super) fn role_of(op: Op, at: usize) -> &'static str {
    match op.role(at) {
        Some(Role::Memref) => "the tensor of a tile",
        Some(Role::Shared | Role::A | Role::B | Role::RowScales | Role::ColumnScales) => {
            "the stage or the part of a shared tile"
        }
        Some(Role::Origin) => "the origin of a tile",
        Some(Role::Barriers | Role::Index | Role::Parity | Role::Rank) => "the index or the parity of a barrier",
        _ => "a scalar operand of a tile",
    }
}

impl Uniformity {
    pub fn analyse(kernel: Op, launch: &Launch) -> Self {
        let mut this = Self {
            facts: HashMap::new(),
            block: launch.block.clone(),
            threads: 32 * launch.all_warps,
            warps: launch.warps,
        };
        let ops = kernel.walk();
        // Values that come round a loop start out as uniform, and only ever get worse.
        while ops.iter().filter(|&&op| this.visit(op)).count() > 0 {}
        this
    }

    fn agreement(&self, value: Value) -> Agreement {
        match self.facts.get(&value) {
            None => Some(Scope::Block),
            Some(Fact::Agrees(scope)) => *scope,
            Some(Fact::Known(values)) => [Scope::Block, Scope::Warpgroup, Scope::Warp].into_iter().find(|scope| {
                values.chunks(32 * scope.warps(self.warps)).all(|chunk| chunk.iter().all(|&value| value == chunk[0]))
            }),
        }
    }

    fn least(&self, values: &[Value]) -> Agreement {
        values.iter().map(|&value| self.agreement(value)).fold(Some(Scope::Block), Agreement::min)
    }

    /// Its value in each thread, where that is known.
    pub fn known(&self, value: Value) -> Option<&[i64]> {
        if let Some(Fact::Known(values)) = self.facts.get(&value) { Some(values) } else { None }
    }

    /// Says whether it learnt anything.
    fn visit(&mut self, op: Op) -> bool {
        let mut updates = Vec::new();
        for (at, target) in flow::targets(op) {
            let owner = if flow::is_structured(op) { op } else { op.parent().unwrap_or(op) };
            updates.push((target, self.least(&[flow::controls(owner), vec![op.operand(at), target]].concat())));
        }
        updates.extend(flow::twins(op).into_iter().map(|(inside, result)| (inside, self.agreement(result))));
        if let (Some(body), "scf.for") = (op.body(), op.name()) {
            updates.push((body.arguments()[0], self.least(&flow::controls(op))));
        }
        let mut facts: Vec<(Value, Fact)> =
            updates.into_iter().map(|(value, scope)| (value, Fact::Agrees(scope))).collect();
        if !flow::is_structured(op) {
            let fact = self.evaluate(op).map_or_else(|| Fact::Agrees(self.estimate(op)), Fact::Known);
            facts.extend(
                op.results().into_iter().filter(|result| !result.ty().is_tensor()).map(|result| (result, fact.clone())),
            );
        }
        facts.into_iter().filter(|(value, fact)| self.facts.insert(*value, fact.clone()).as_ref() != Some(fact)).count()
            > 0
    }

    fn estimate(&self, op: Op) -> Agreement {
        let own = self.least(&op.operands());
        let is_broadcast =
            || op.attr("mode").is_some_and(|mode| mode.case() == "idx") && self.agreement(op.operand(1)).is_some();
        match op.name() {
            "gpu.all_reduce" => Some(Scope::Block),
            _ if op.is(Opcode::ToScalar) => scope_of(op),
            "gpu.subgroup_reduce" if op.has_attr("cluster_size") => own,
            "gpu.subgroup_reduce" | "gpu.subgroup_broadcast" | "nvvm.vote.sync" | "nvvm.redux.sync" => {
                own.max(Some(Scope::Warp))
            }
            "gpu.shuffle" if is_broadcast() => own.max(Some(Scope::Warp)),
            "gpu.global_id"
            | "memref.alloca"
            | "llvm.alloca"
            | "llvm.cmpxchg"
            | "llvm.inline_asm"
            | "llvm.call_intrinsic" => None,
            name if name.contains("atomic") || op.is_atomic() => None,
            "func.call" | "llvm.call" if !op.callee().is_some_and(|callee| callee.starts_with("__nv_")) => None,
            name if op.dialect() == "nvvm"
                && !["ctaid", "ntid", "cluster"].iter().any(|uniform| name.contains(uniform)) =>
            {
                None
            }
            // What an op's regions give can depend on all that they use.
            _ => op.walk().into_iter().map(|inner| self.least(&inner.operands())).fold(own, Agreement::min),
        }
    }

    /// Only small numbers are followed, so that widths do not matter, and negative ones only where signs do not.
    fn evaluate(&self, op: Op) -> Option<Rc<[i64]>> {
        let &[result] = &op.results()[..] else { return None };
        let limit =
            1i64 << result.ty().width().filter(|_| result.ty().float_width().is_none())?.saturating_sub(1).clamp(1, 31);
        let operands: Vec<&[i64]> =
            op.operands().into_iter().map(|operand| self.known(operand)).collect::<Option<_>>()?;
        let axis = || {
            let name = op.attr("dimension").map_or_else(|| op.name().to_owned(), Attr::case);
            ["x", "y", "z"].iter().position(|axis| name.ends_with(axis))
        };
        let name = op.name().trim_start_matches("arith.").trim_start_matches("nvvm.read.ptx.sreg.");
        let name = AS_IN_ARITH.iter().find(|(own, _)| *own == name).map_or(name, |(_, same)| same);
        let by_name = op.attr("pred").and_then(|pred| PREDICATES.iter().position(|&name| name == pred.case()));
        let (constant, predicate, axis) = (result.constant(), by_name.unwrap_or(int_attr(op, "predicate")), axis());
        let is_unsigned = name.ends_with("ui") || ["floordivsi", "shrsi", "shli"].contains(&name) || predicate > 5;
        let of_thread = |thread: usize| {
            let (position, args) = (thread as i64, operands.iter().map(|values| values[thread]).collect::<Vec<_>>());
            let value = match (name, &args[..]) {
                _ if is_unsigned && args.iter().any(|&arg| arg < 0) => return None,
                ("gpu.thread_id" | "tid.x" | "tid.y" | "tid.z", _) => {
                    position / self.block[..axis?].iter().product::<i64>() % self.block[axis?]
                }
                ("gpu.block_dim" | "ntid.x" | "ntid.y" | "ntid.z", _) => self.block[axis?],
                ("gpu.lane_id" | "laneid", _) => position % 32,
                ("gpu.subgroup_id", _) => position / 32,
                ("index_cast" | "index_castui" | "extui" | "trunci", &[a]) => a,
                (_, &[a]) if op.is(Opcode::MaskedIndex) => a,
                ("extsi", &[a]) if op.operand(0).ty().int_width() > Some(1) => a,
                ("addi", &[a, b]) => a + b,
                ("subi", &[a, b]) => a - b,
                ("muli", &[a, b]) => a * b,
                ("divui" | "divsi" | "floordivsi", &[a, b]) => a.checked_div(b)?,
                ("remui" | "remsi", &[a, b]) => a.checked_rem(b)?,
                ("shrui" | "shrsi", &[a, b]) => a >> b.min(32),
                ("shli", &[a, b]) => a << b.min(32),
                ("andi", &[a, b]) => a & b,
                ("ori", &[a, b]) => a | b,
                ("xori", &[a, b]) => a ^ b,
                ("select", &[condition, a, b]) => [b, a][condition as usize],
                ("cmpi", &[a, b]) => {
                    [a == b, a != b, a < b, a <= b, a > b, a >= b, a < b, a <= b, a > b, a >= b][predicate].into()
                }
                _ => constant?,
            };
            (if result.ty().int_width() == Some(1) { 0 } else { -limit }..limit).contains(&value).then_some(value)
        };
        // Most are constants, or computed from such.
        let is_same = |values: &&[i64]| values[1..] == values[..values.len() - 1];
        if operands.iter().all(is_same) && (constant.is_some() || !operands.is_empty()) {
            return of_thread(0).map(|value| vec![value; self.threads].into());
        }
        (0..self.threads).map(of_thread).collect()
    }

    /// Whether the lanes of a warp always get to `op` together.
    pub fn keeps_warps_whole(&self, kernel: Op, op: Op) -> bool {
        self.keeps_whole(kernel, op, Scope::Warp)
    }

    /// The same for the threads of any scope.
    pub fn keeps_whole(&self, kernel: Op, op: Op, scope: Scope) -> bool {
        op.ancestors()
            .take_while(|&outer| outer != kernel)
            .all(|outer| self.least(&flow::controls(outer)) >= Some(scope))
    }

    /// Fails if a tile op has an operand that is known to differ within its scope. It gives those that may.
    pub fn check_operands(&self, kernel: Op) -> Result<HashMap<Op, Vec<(usize, Scope)>>> {
        let mut doubtful: HashMap<Op, Vec<(usize, Scope)>> = HashMap::new();
        for op in kernel.walk().into_iter().filter(|&op| op.dialect() == "mosaic" || is_elementwise(op)) {
            let of_result = || is_elementwise(op).then(|| tile_type(op.result(0)).scope);
            let of_warp =
                || (op.is(Opcode::BarrierWait)).then_some(Scope::Warp).filter(|_| self.keeps_warps_whole(kernel, op));
            let Some(scope) = scope_of(op).or_else(of_result).or_else(of_warp) else { continue };
            // Each warp brings a tile of its own to a gather.
            let is_doubtful = |it: Value| !it.ty().is_tensor() && self.agreement(it) < Some(scope);
            for (at, operand) in op.operands().into_iter().enumerate().filter(|&(_, it)| is_doubtful(it)) {
                let size = 32 * scope.warps(self.warps);
                let always_runs = op
                    .ancestors()
                    .take_while(|&outer| outer != kernel)
                    .all(|outer| outer.name() == "scf.if" && self.known(outer.operand(0)).is_some());
                let differing = self.known(operand).filter(|_| always_runs).and_then(|values| {
                    let differs =
                        |&thread: &usize| values[thread] != values[thread / size * size] && may_reach(op, thread, self);
                    (0..self.threads)
                        .find(differs)
                        .map(|thread| [thread / size * size, thread].map(|it| (values[it], it)))
                });
                if let Some([(first, leader), (other, thread)]) = differing {
                    let message = format!(
                        "{} must be the same in a whole {scope}, and is {first} in thread {leader} and {other} in thread {thread}",
                        role_of(op, at)
                    );
                    let help =
                        "compute it from values that the scope shares, give the tile a smaller scope, or use an iota";
                    return Err(op.invalid(message).with_help(help));
                }
                doubtful.entry(op).or_default().push((at, scope));
            }
        }
        Ok(doubtful)
    }

    pub fn check_scopes(&self, kernel: Op) -> Result<()> {
        for (op, scope) in kernel.walk().into_iter().filter_map(|op| Some((op, scope_of(op)?))) {
            let mut around = op.ancestors().take_while(|&outer| outer != kernel);
            let Some(branch) = around.find(|&outer| self.least(&flow::controls(outer)) < Some(scope)) else { continue };
            let parts = self.least(&flow::controls(branch)).map_or("threads".into(), |scope| format!("{scope}s"));
            return Err(op
                .invalid(format!(
                    "a whole {scope} must run `{}`, and it is under a branch that only part of one may take",
                    op.name()
                ))
                .with_note(branch.loc().position(), format!("the {parts} of a {scope} may go different ways here"))
                .with_help("branch on a value that the whole scope shares, or give the tile a smaller scope"));
        }
        Ok(())
    }
}

/// Whether `thread` may get to `op`, as far as the branches on known values tell.
pub(super) fn may_reach(op: Op, thread: usize, uniformity: &Uniformity) -> bool {
    std::iter::once(op).chain(op.ancestors()).all(|inner| {
        match inner.parent().filter(|outer| outer.name() == "scf.if") {
            Some(branch) => uniformity
                .known(branch.operand(0))
                .is_none_or(|taken| (taken[thread] != 0) == (Some(inner.block()) == branch.body())),
            None => true,
        }
    })
}
