//! Proves that all lanes of a warp reach an op together, and agree on a value.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::describe::param_types;
use crate::device::forall::{Level, mappings};
use crate::device::warp::{WARP, known_block_size};
use crate::ir::{AffineExpr, Attr, Op, PREDICATES, Value};

/// A value is a multiple of `step` that the lanes agree on, plus a number from 0 to `spread`.
#[derive(Clone, Copy)]
struct Lanes {
    step: i64,
    spread: i64,
    constant: Option<i64>,
}

const SAME: Lanes = Lanes { step: 1, spread: 0, constant: None };

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Lanes {
    fn of(constant: i64) -> Self {
        Self { step: constant.checked_abs().unwrap_or(1), spread: 0, constant: Some(constant) }
    }

    fn apply(self, operator: &str, other: Self) -> Option<Self> {
        let (lanes, divisor) =
            (|step, spread| Some(Self { step, spread, constant: None }), other.constant.filter(|&it| it > 0));
        // Then no multiple of the divisor lies between two lanes.
        let common = divisor.map(|divisor| gcd(self.step, divisor)).filter(|&common| self.spread < common);
        match operator {
            "+" => lanes(gcd(self.step, other.step), self.spread.checked_add(other.spread)?),
            "*" if self.spread == 0 && other.spread == 0 => lanes(self.step.checked_mul(other.step).unwrap_or(1), 0),
            "*" if self.spread == 0 => other.apply("*", self),
            "*" => lanes(self.step.checked_mul(divisor?)?, self.spread.checked_mul(divisor?)?),
            _ if self.spread == 0 && other.spread == 0 => Some(SAME),
            "floordiv" => common.map(|_| SAME),
            "mod" => lanes(common?, self.spread),
            _ => None,
        }
    }
}

pub(super) struct Warps {
    kernel: Op,
    /// Whether a row of the block is whole warps.
    has_rows: bool,
    /// Whether each warp has all its lanes.
    pub are_full: bool,
    known: RefCell<HashMap<Value, Option<Lanes>>>,
}

/// The operands of a loop or a branch that decide what runs.
fn controls(op: Op) -> Option<Vec<Value>> {
    let is_of_warps =
        || mappings(op).is_ok_and(|(all, _)| all.iter().all(|it| !matches!(it.level, Level::Thread | Level::Lane)));
    match op.name() {
        "scf.for" | "affine.for" => Some(op.operands()[..op.operands().len() - op.results().len()].to_vec()),
        "scf.if" | "affine.if" | "scf.index_switch" => Some(op.operands()),
        "scf.forall" | "scf.parallel" if is_of_warps() => Some(op.operands()),
        _ => None,
    }
}

impl Warps {
    pub fn new(kernel: Op, has_rows: bool, are_full: bool) -> Self {
        let are_full = are_full && kernel.walk_named("nvvm.exit").is_empty();
        Self { kernel, has_rows, are_full, known: RefCell::default() }
    }

    pub fn are_together(&self, op: Op) -> bool {
        let keeps_together = |outer: Op| controls(outer).is_some_and(|all| all.into_iter().all(|it| self.agree_on(it)));
        self.kernel.body().is_some_and(|entry| op.within(entry).is_some())
            && op.ancestors().take_while(|&outer| outer != self.kernel).all(keeps_together)
    }

    pub fn agree_on(&self, value: Value) -> bool {
        self.lanes(value).is_some_and(|lanes| lanes.spread == 0)
    }

    fn lanes(&self, value: Value) -> Option<Lanes> {
        if let Some(&known) = self.known.borrow().get(&value) {
            return known;
        }
        let lanes = value.definer().map_or_else(|| self.of_argument(value), |op| self.of_result(op, value));
        self.known.borrow_mut().insert(value, lanes);
        lanes
    }

    fn of_argument(&self, value: Value) -> Option<Lanes> {
        let (block, owner) = (value.owner()?, value.owner()?.parent()?);
        let at = block.arguments().iter().position(|&it| it == value)?;
        let agrees = match owner == self.kernel {
            // Private attributions come last.
            true => {
                owner.body() == Some(block) && (at < param_types(owner).len() || value.ty().address_space() == Some(3))
            }
            false => {
                (at == 0 || !owner.name().ends_with(".for")) && controls(owner)?.into_iter().all(|it| self.agree_on(it))
            }
        };
        agrees.then_some(SAME)
    }

    fn of_result(&self, op: Op, value: Value) -> Option<Lanes> {
        let is_x = || op.attr("dimension").is_some_and(|axis| axis.case() == "x");
        let binary = |operator: &str| self.lanes(op.operand(0))?.apply(operator, self.lanes(op.operand(1))?);
        let by_power = |power: u32| self.lanes(op.operand(0))?.apply("floordiv", Lanes::of(1i64.checked_shl(power)?));
        // A division with a sign rounds down only what is not negative.
        let is_id = || {
            let source = op
                .operand(0)
                .definer()
                .map(|it| if it.name().contains("index_cast") { it.operand(0) } else { it.result(0) });
            source.and_then(Value::definer).is_some_and(|it| it.name() == "gpu.thread_id")
        };
        // Lanes that have one quotient by a number are on one side of it.
        let is_threshold = || {
            let name = op.attr("predicate").and_then(Attr::int).and_then(|at| PREDICATES.get(at as usize));
            name.is_some_and(|name| name.ends_with("lt") || name.ends_with("ge"))
        };
        let special = match op.name() {
            _ if value.constant().is_some() => value.constant().map(Lanes::of),
            "gpu.global_id" if !self.has_rows => return None,
            "gpu.thread_id" if !self.has_rows && !matches!(known_block_size(op).as_deref(), Some([_, 1, 1])) => {
                return None;
            }
            "gpu.thread_id" | "gpu.global_id" if is_x() => Some(Lanes { step: WARP, spread: WARP - 1, constant: None }),
            "gpu.block_dim" if self.has_rows && is_x() => Some(Lanes { step: WARP, ..SAME }),
            "gpu.subgroup_size" => Some(Lanes::of(WARP)),
            "arith.addi" | "index.add" => binary("+"),
            "arith.muli" | "index.mul" => binary("*"),
            "arith.divui" | "index.divu" | "arith.floordivsi" | "index.floordivs" => binary("floordiv"),
            "arith.divsi" | "index.divs" if is_id() => binary("floordiv"),
            "arith.cmpi" if is_threshold() => binary("floordiv"),
            "arith.remui" | "index.remu" => binary("mod"),
            "arith.shrui" | "arith.shrsi" => op.operand(1).constant().and_then(|bits| by_power(bits.try_into().ok()?)),
            "arith.andi" => op.operand(1).constant().and_then(|mask| by_power(mask.trailing_zeros())),
            "arith.index_cast" | "arith.index_castui" if value.ty().width() >= Some(32) => self.lanes(op.operand(0)),
            "affine.apply" => op.attr("map").and_then(Attr::affine_results).and_then(|map| self.of_affine(&map[0], op)),
            _ => None,
        };
        special
            .or_else(|| (follows_operands(op) && op.operands().into_iter().all(|it| self.agree_on(it))).then_some(SAME))
    }

    fn of_affine(&self, expr: &AffineExpr, op: Op) -> Option<Lanes> {
        match expr {
            AffineExpr::Input(at) => self.lanes(op.operand(*at)),
            AffineExpr::Constant(value) => Some(Lanes::of(*value)),
            AffineExpr::Binary(operator, sides) => {
                self.of_affine(&sides[0], op)?.apply(operator, self.of_affine(&sides[1], op)?)
            }
        }
    }
}

/// Whether lanes that give the op the same operands get the same results, and the same memory behind them.
fn follows_operands(op: Op) -> bool {
    const GPU: &str =
        "block_id block_dim grid_dim thread_id global_id subgroup_id num_subgroups cluster_id dynamic_shared_memory";
    let (dialect, name) = op.name().split_once('.').unwrap_or_default();
    match dialect {
        "memref" if name.starts_with("alloc") => op.result(0).ty().address_space() == Some(3),
        "arith" | "index" | "math" | "ub" | "affine" | "memref" | "vector" => {
            op.regions().is_empty() && !name.contains("atomic")
        }
        "gpu" => GPU.split(' ').any(|own| own == name),
        _ => false,
    }
}
