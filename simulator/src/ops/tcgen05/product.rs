//! `tcgen05.mma`, dense, with and without block scales.

use mosaic_abi::Result;

use super::{issue, ranks};
use crate::cluster::{Call, Cluster};
use crate::ops::float::Format;
use crate::ops::matrix::{Element, Matrix};
use crate::ops::operand::Layout;
use crate::ops::{Op, Run, immediate, no_model};
use crate::place::{Access, Actor, Space};
use crate::report::misuse;
use crate::shadow::ASYNC;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    F16,
    Tf32,
    I8,
    /// Floats of 8, 6 or 4 bits, each in the room of a byte.
    F8,
    /// Floats of 4 bits, side by side.
    F4,
}

/// What the instruction's text says, with the words of its operands. The first four are D, A, B and the descriptor.
#[derive(Clone, Copy)]
struct Form {
    kind: Kind,
    blocks: usize,
    a_is_in_tensor_memory: bool,
    /// How many scales a row has. If any, the next two words are their addresses.
    scales: usize,
    /// A bit for each lane that is left as it is.
    disabled: Option<usize>,
    accumulates: usize,
}

/// What its descriptor says.
struct Shape {
    /// The rows of each block.
    rows: usize,
    n: usize,
    k: usize,
    a: Element,
    b: Element,
    d: Element,
}

pub(super) fn model(op: Op<'_>, blocks: usize) -> Option<Run> {
    let kind = op.ptx_words().find_map(|word| word.strip_prefix("kind::"))?;
    let is_fine = op.has_ptx("scale_vec::4X") || op.has_ptx("block16");
    let (kind, scales) = match kind {
        "f16" => (Kind::F16, 0),
        "tf32" => (Kind::Tf32, 0),
        "i8" => (Kind::I8, 0),
        "f8f6f4" => (Kind::F8, 0),
        "mxf8f6f4" => (Kind::F8, 1),
        "mxf4" | "mxf4nvf4" => (Kind::F4, if is_fine { 4 } else { 2 }),
        _ => return None,
    };
    let disabled = Some(4).filter(|&word| op.operand_type(word) == "vector");
    let accumulates = op.group(if scales > 0 { 6 } else { 4 + usize::from(disabled.is_some()) })?;
    if ["sp", "ws", "ashift"].iter().any(|word| op.has_ptx(word))
        || disabled.is_some() && op.group_words(4) != 4 * blocks
    {
        return None;
    }
    let form =
        Form { kind, blocks, a_is_in_tensor_memory: op.operand_type(1) == "tensor", scales, disabled, accumulates };
    immediate(move |cluster, call| form.run(cluster, call))
}

fn field(call: Call, first: u32, bits: u32) -> usize {
    (call.u32(3) >> first & ((1 << bits) - 1)) as usize
}

impl Form {
    fn shape(self, call: Call) -> Result<Shape> {
        let element = |code: usize| match (self.kind, code) {
            (Kind::F16, 0) => Some(Element::Float(Format::F16)),
            (Kind::F16, 1) => Some(Element::Float(Format::BF16)),
            (Kind::Tf32, 2) => Some(Element::Tf32),
            (Kind::I8, 0) => Some(Element::Unsigned(8)),
            (Kind::I8, 1) => Some(Element::Signed(8)),
            (Kind::F8, 0) => Some(Element::Float(Format::E4M3)),
            (Kind::F8, 1) => Some(Element::Float(Format::E5M2)),
            (Kind::F8, 3..=5) => Some(Element::Padded([Format::E2M3, Format::E3M2, Format::E2M1][code - 3])),
            (Kind::F4, 1) => Some(Element::Float(Format::E2M1)),
            _ => None,
        };
        let d = match (self.kind, if self.scales > 0 { 1 } else { field(call, 4, 2) }) {
            (Kind::I8, 2) => Some(Element::Signed(32)),
            (Kind::F16 | Kind::F8, 0) => Some(Element::Float(Format::F16)),
            (kind, 1) if kind != Kind::I8 => Some(Element::Float(Format::F32)),
            _ => None,
        };
        let (Some(a), Some(b), Some(d)) = (element(field(call, 7, 3)), element(field(call, 10, 3)), d) else {
            return Err(misuse(format!(
                "the instruction descriptor {:#x} has types that this kind lacks",
                call.u32(3)
            )));
        };
        let (m, n) = (field(call, 24, 5) << 4, field(call, 17, 6) << 3);
        if ![64, 128].contains(&(m / self.blocks)) || !(1..=256).contains(&n) || !n.is_multiple_of(8 * self.blocks) {
            return Err(misuse(format!("a product by {} blocks cannot have M = {m} and N = {n}", self.blocks)));
        }
        let is_absolute = |word: usize| call.get(word) >> 52 & 1 == 1;
        if field(call, 2, 1) == 1
            || self.scales > 0 && (field(call, 31, 1) == 1 || m / self.blocks < 128)
            || is_absolute(1)
            || is_absolute(2)
        {
            return Err(no_model("a `tcgen05.mma` that is sparse, has K = 96, or scales 64 rows of a block"));
        }
        Ok(Shape { rows: m / self.blocks, n, k: 256 / a.bits(), a, b, d })
    }

    fn run(self, cluster: &mut Cluster<'_>, call: Call) -> Result<()> {
        let shape @ Shape { rows, n, k, .. } = &self.shape(call)?;
        let (rows, n, k, ranks) = (*rows, *n, *k, ranks(cluster, call, self.blocks)?);
        let (actor, view) = issue(cluster, call);
        let in_order = Actor { view: Some(&view), ..actor };
        let sign = if field(call, 13, 1) == field(call, 14, 1) { 1.0 } else { -1.0 };
        // Each block of a pair holds half of B's columns, and its own rows of A and of D.
        let (mut right, share) = (Matrix::new(k, n), n / self.blocks);
        for (index, rank) in ranks.clone().enumerate() {
            let layout = Layout { descriptor: call.get(2), rank, transposed: field(call, 16, 1) == 1 };
            layout.read(cluster, actor, shape.b, [share, k], |at, k, value| {
                *right.at((k, index * share + at)) = sign * value
            })?;
        }
        for (index, rank) in ranks.enumerate() {
            let mut left = Matrix::new(rows, k);
            if self.a_is_in_tensor_memory {
                for row in 0..rows {
                    let read = Access::read(Space::Shared, 1).with(ASYNC);
                    let place =
                        cluster.touch_tensor(in_order, read, rank, call.u32(1), [self.lane(shape, row), 0], 8)?;
                    let packed = shape.a.packed();
                    (0..k).for_each(|at| {
                        *left.at((row, at)) = shape.a.unpack(place.load(at / packed * 4, 4), at % packed)
                    });
                }
            } else {
                let layout = Layout { descriptor: call.get(1), rank, transposed: field(call, 15, 1) == 1 };
                layout.read(cluster, actor, shape.a, [rows, k], |row, k, value| *left.at((row, k)) = value)?;
            }
            let mut right = right.clone();
            if self.scales > 0 {
                let (of_rows, of_columns) = (
                    self.scales(cluster, in_order, call, rank, 4, rows)?,
                    self.scales(cluster, in_order, call, rank, 5, n)?,
                );
                left.scale(|row, at| of_rows.get((row, at * self.scales / k)));
                right.scale(|at, column| of_columns.get((column, at * self.scales / k)));
            }
            let mut sums = Matrix::new(rows, n);
            sums.add_product(&left, &right, shape.a);
            self.store(cluster, in_order, call, [index, rank], shape, &sums)?;
        }
        Ok(())
    }

    /// The lane of a row. One block spreads 64 rows over the lower halves of its four quarters.
    fn lane(self, shape: &Shape, row: usize) -> usize {
        if shape.rows == 64 && self.blocks == 1 { row / 16 * 32 + row % 16 } else { row }
    }

    /// The scales of `count` rows of A or columns of B, whose address is in `word`. Each 32 take a column, and every
    /// quarter of the lanes has a copy.
    fn scales(
        self,
        cluster: &mut Cluster<'_>,
        actor: Actor<'_>,
        call: Call,
        rank: usize,
        word: usize,
        count: usize,
    ) -> Result<Matrix> {
        let (first, mut scales) = (field(call, if word == 4 { 29 } else { 4 }, 2), Matrix::new(count, self.scales));
        if first + self.scales > 4 {
            return Err(misuse(format!("{} scales cannot start at byte {first} of a column", self.scales)));
        }
        let (format, read) = (
            if field(call, 23, 1) == 1 { Format::UE8M0 } else { Format::E4M3 },
            Access::read(Space::Shared, 1).with(ASYNC),
        );
        // The two high bits of the address may repeat the byte.
        let address = call.u32(word) & !(3 << 30);
        for index in 0..count {
            let mut copy = |quarter: usize| {
                let place =
                    cluster.touch_tensor(actor, read, rank, address, [32 * quarter + index % 32, index / 32], 1)?;
                Ok(place.load(first, self.scales))
            };
            let copies: Vec<u64> =
                if word == 4 { index / 32..index / 32 + 1 } else { 0..4 }.map(&mut copy).collect::<Result<_>>()?;
            if copies.iter().any(|&copy| copy != copies[0]) {
                return Err(misuse("each quarter of the lanes of tensor memory must hold the same scales"));
            }
            (0..self.scales).for_each(|at| *scales.at((index, at)) = format.decode(copies[0] >> (8 * at)).abs());
        }
        Ok(scales)
    }

    /// Adds the product to the accumulator of the `index`th block, which has this rank.
    fn store(
        self,
        cluster: &mut Cluster<'_>,
        actor: Actor<'_>,
        call: Call,
        [index, rank]: [usize; 2],
        shape: &Shape,
        sums: &Matrix,
    ) -> Result<()> {
        // With 64 rows, each block of a pair keeps the second half of the columns in its upper lanes.
        let halves = if shape.rows == 64 { self.blocks } else { 1 };
        let (columns, accumulates, saturates) =
            (shape.n / halves, call.get(self.accumulates) != 0, field(call, 3, 1) == 1);
        let exponent = if call.inputs > self.accumulates + 1 { call.u32(self.accumulates + 1).min(15) } else { 0 };
        let (weight, access) = (1.0 / f64::from(1 << exponent), Access::write(Space::Shared, 1).with(ASYNC));
        for (half, row) in (0..halves).flat_map(|half| (0..shape.rows).map(move |row| (half, row))) {
            let lane = self.lane(shape, row) + 64 * half;
            let own = (lane + (call.u32(0) >> 16) as usize) % 128;
            if self.disabled.is_some_and(|word| call.u32(word + 4 * index + own / 32) >> (own % 32) & 1 == 1) {
                continue;
            }
            let place = cluster.touch_tensor(
                actor,
                Access { uses: accumulates, ..access },
                rank,
                call.u32(0),
                [lane, 0],
                columns,
            )?;
            for column in 0..columns {
                let old = if accumulates { weight * shape.d.unpack(place.load(4 * column, 4), 0) } else { 0.0 };
                let new = shape.d.pack(saturates, |part| {
                    if part == 0 { old + sums.get((row, half * columns + column)) } else { 0.0 }
                });
                place.store(4 * column, 4, new);
            }
        }
        Ok(())
    }
}
