//! Loads and stores between a shared tile and registers, with no bank conflicts where the layout leaves any freedom.

use std::collections::HashMap;

use mosaic_dialect::{Feature, Opcode, Role};
use mosaic_layout::{Bit, COLUMN, LANE_BITS, Layout, ROW, twists};

use super::Lowerer;
use super::global::run_starts;
use super::shared::View;
use super::tile::{Tile, pack, packed_type, register_type, unpack};
use crate::Result;
use crate::ir::{Builder, Op, Value};

/// One instruction.
struct Access {
    address: Value,
    /// The offsets of the registers that it moves, in order.
    registers: Vec<[usize; 2]>,
}

enum Method {
    /// Plain accesses, after which these pairs of a lane bit and a register bit are to be [untwisted](twists).
    Runs(Vec<(usize, Bit)>),
    /// `ldmatrix` or `stmatrix`, transposing or not.
    Matrices(bool),
}

/// If the layout is that of `ldmatrix`: whether of its transposing form, and the register bits within a word.
fn matrix_form(view: &View, layout: &Layout) -> Option<(bool, Vec<Bit>)> {
    let per_word = 4 / view.swizzle.element;
    if view.is_remote || per_word == 0 || view.longest_run() != 4 * per_word {
        return None;
    }
    let has_form = |along: usize| {
        let lanes = Bit::range(along, per_word, 4 * per_word).chain(Bit::range(1 - along, 1, 8)).map(Some);
        let word: Vec<Bit> = Bit::range(along, 1, per_word).collect();
        (lanes.eq(layout.threads()[..LANE_BITS].iter().copied())
            && word.iter().all(|&bit| !layout.threads().contains(&Some(bit))))
        .then_some(word)
    };
    has_form(COLUMN)
        .map(|word| (false, word))
        .or_else(|| has_form(ROW).filter(|_| per_word == 2).map(|word| (true, word)))
}

/// The positions that differ from `at` in any of `bits`, the first of which counts fastest.
pub(super) fn corners(at: [usize; 2], bits: &[Bit]) -> Vec<[usize; 2]> {
    bits.iter()
        .fold(vec![at], |corners, bit| corners.iter().copied().chain(corners.iter().map(|&at| bit.flip(at))).collect())
}

fn plus(one: [usize; 2], other: [usize; 2]) -> [usize; 2] {
    [one[ROW] + other[ROW], one[COLUMN] + other[COLUMN]]
}

pub(super) fn matrix_op<'c>(b: Builder<'c>, name: &'c str, transposed: bool) -> crate::ir::OpSpec<'c> {
    b.op(name)
        .attr_text("layout", if transposed { "#nvvm.mma_layout<col>" } else { "#nvvm.mma_layout<row>" })
        .attr_text("shape", "#nvvm.ld_st_matrix_shape<m = 8, n = 8>")
        .attr_text("eltType", "#nvvm.ld_st_matrix_elt_type<b16>")
}

impl<'c> Lowerer<'_, 'c> {
    /// The instructions that move the part of `view` at `first` which has the layout's shape.
    fn accesses(
        &self,
        b: Builder<'c>,
        view: &View,
        layout: &Layout,
        first: [usize; 2],
        has_matrices: bool,
    ) -> (Method, Vec<Access>) {
        if let Some((transposed, word)) = matrix_form(view, layout).filter(|_| has_matrices) {
            // Each lane gives the address of one row of one of up to four matrices.
            let between =
                layout.register_bits(ROW).chain(layout.register_bits(COLUMN)).filter(|bit| !word.contains(bit));
            let between: Vec<Bit> = between.take(2).collect();
            let lanes = Bit::range(ROW, 1, 8).map(Some).chain((0..2).map(|at| between.get(at).copied()));
            let bits: Vec<Option<Bit>> = lanes.chain(layout.threads()[LANE_BITS..].iter().copied()).collect();
            let (anchor, moved) = (view.anchor(b, self.origin_with(b, layout, &bits)), [word, between].concat());
            let starts = layout.registers().into_iter().filter(|&at| !moved.iter().any(|bit| bit.is_in(at)));
            let access =
                |at| Access { address: view.address(b, anchor, plus(first, at)), registers: corners(at, &moved) };
            return (Method::Matrices(transposed), starts.map(access).collect());
        }
        let (run, origin) = (layout.run(view.longest_run()), self.origin(b, layout));
        let twists = twists(layout, &view.swizzle, run);
        let mut anchors = HashMap::new();
        let access = |at: [usize; 2]| {
            let untwisted = twists.iter().filter(|(_, bit)| bit.is_in(at)).fold(at, |at, (_, bit)| bit.flip(at));
            let anchor =
                *anchors.entry([at[ROW] - untwisted[ROW], at[COLUMN] - untwisted[COLUMN]]).or_insert_with(|| {
                    let twist = |mut origin: [Value; 2], &(lane, bit): &(usize, Bit)| {
                        let [if_clear, if_set] = [at, bit.flip(at)].map(|at| b.i32((at[bit.axis] & bit.step) as i64));
                        origin[bit.axis] =
                            b.binary("llvm.or", origin[bit.axis], b.select(self.has_bit(b, lane), if_set, if_clear));
                        origin
                    };
                    view.anchor(b, twists.iter().fold(origin, twist))
                });
            Access {
                address: view.address(b, anchor, plus(first, untwisted)),
                registers: (0..run).map(|step| plus(at, [0, step])).collect(),
            }
        };
        let accesses = run_starts(layout, run).into_iter().map(access).collect();
        (Method::Runs(twists), accesses)
    }

    /// Swaps the registers that twisted lanes access in the other order. It is its own inverse.
    fn twist(&self, b: Builder<'c>, tile: Tile, method: &Method) -> Tile {
        let Method::Runs(twists) = method else { return tile };
        twists.iter().fold(tile, |tile, &(lane, bit)| {
            let is_twisted = self.has_bit(b, lane);
            Tile::build(&tile.layout, |at| b.select(is_twisted, tile.at(bit.flip(at)), tile.at(at)))
        })
    }

    pub(super) fn load_shared(&self, b: Builder<'c>, view: &View, layout: &Layout, first: [usize; 2]) -> Tile {
        let (register, element) = (register_type(b.cx, view.ty.element), view.swizzle.element);
        let (method, accesses) = self.accesses(b, view, layout, first, true);
        let mut loaded = HashMap::new();
        for Access { address, registers } in accesses {
            let (bytes, word) = (registers.len() * element, b.cx.ty("i32"));
            let values = match method {
                Method::Runs(_) => {
                    unpack(b, b.load_aligned(address, packed_type(b.cx, bytes), bytes), register, registers.len())
                }
                Method::Matrices(transposed) => {
                    let load = matrix_op(b, "nvvm.ldmatrix", transposed)
                        .operands(&[address])
                        .attr("num", b.cx.int_attr(word, bytes as i64 / 4));
                    let words = if bytes == 4 {
                        vec![load.value(word)]
                    } else {
                        b.fields(load.value(b.cx.struct_type(word, bytes / 4)))
                    };
                    words.into_iter().flat_map(|word| unpack(b, word, register, 4 / element)).collect()
                }
            };
            loaded.extend(registers.into_iter().zip(values));
        }
        self.twist(b, Tile::build(layout, |at| loaded[&at]), &method)
    }

    /// Follows a load or a store of a shared tile with its fence, unless a later op makes one before anyone can hear from this
    /// thread. Each fence waits for all the thread's accesses.
    pub(super) fn fence_access(&self, b: Builder<'c>, op: Op) {
        let (shared, proxies) = (op.the(Role::Shared), &self.plan.proxies);
        if self.views[&shared].is_remote || !proxies.is_fenced_soon(op) {
            self.fence_proxies(b, &[shared], op.is(Opcode::SharedStore));
        }
    }

    pub(super) fn shared_store(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        let tile = self.operand(b, op, 0)?;
        let (tile, view) = (self.cleared(b, op, tile), &self.views[&op.operand(1)]);
        let (layout, element, has_stmatrix) =
            (tile.layout.clone(), view.swizzle.element, self.unit.has(Feature::MatrixStores));
        self.check_whole(b, op, Some((&tile.mask, &layout)));
        self.as_owner(b, &layout, |b| {
            let (method, accesses) = self.accesses(b, view, &layout, [0, 0], has_stmatrix);
            let tile = self.twist(b, tile, &method);
            for Access { address, registers } in accesses {
                let values: Vec<Value> = registers.into_iter().map(|at| tile.at(at)).collect();
                if let Method::Matrices(transposed) = method {
                    let words: Vec<Value> = values.chunks(4 / element).map(|word| pack(b, word)).collect();
                    matrix_op(b, "nvvm.stmatrix", transposed).operands(&[address]).operands(&words).build();
                } else {
                    b.store_aligned(pack(b, &values), address, values.len() * element);
                }
            }
        });
        self.fence_access(b, op);
        Ok(())
    }

    /// Follows a thread's own accesses to these shared tiles with a [fence](crate::tiles::proxies), if they need one.
    pub(super) fn fence_proxies(&self, b: Builder<'c>, tiles: &[Value], writes: bool) {
        if self.unit.has(Feature::Tma) && tiles.iter().any(|&tile| self.plan.proxies.needs_fence(tile, writes)) {
            let is_remote = tiles.iter().any(|tile| self.views[tile].is_remote);
            let space = if is_remote { "#nvvm.shared_space<cluster>" } else { "#nvvm.shared_space<cta>" };
            b.op("nvvm.fence.proxy")
                .attr_text("kind", "#nvvm.proxy_kind<async.shared>")
                .attr_text("space", space)
                .build();
        }
    }
}
