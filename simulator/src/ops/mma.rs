//! `mma.sync`, dense, sparse and with block scales.

use mosaic_abi::sim::Site;

use super::float::Format;
use super::matrix::{Element, Matrix, accumulator_position, left_position};
use super::warp::whole;
use super::{Op, Run};
use crate::cluster::Call;

/// A matrix that a warp holds in registers.
#[derive(Clone, Copy)]
pub(super) struct Fragment {
    pub element: Element,
    /// Its first word among the operands, and how many words it has.
    pub first: usize,
    pub words: usize,
}

impl Fragment {
    /// Gives `put` each of a lane's elements, with its index.
    #[inline]
    pub fn read(self, call: Call, mut put: impl FnMut(usize, f64)) {
        let packed = self.element.packed();
        for word in 0..self.words {
            let bits = call.get(self.first + word);
            (0..packed).for_each(|part| put(word * packed + part, self.element.unpack(bits, part)));
        }
    }

    /// Sets a lane's results, which have this fragment's type, from the value of each index.
    #[inline]
    pub fn write(self, call: Call, saturates: bool, value: impl Fn(usize) -> f64) {
        let packed = self.element.packed();
        (0..call.outputs)
            .for_each(|word| call.set(word, self.element.pack(saturates, |part| value(word * packed + part))));
    }

    pub fn gather(
        self,
        calls: &[Call],
        mut matrix: Matrix,
        position: impl Fn(usize, usize) -> (usize, usize),
    ) -> Matrix {
        for (lane, &call) in calls.iter().enumerate() {
            self.read(call, |index, value| *matrix.at(position(lane, index)) = value);
        }
        matrix
    }
}

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    let is_sparse = match op.name() {
        "nvvm.mma.sync" => false,
        "nvvm.mma.sp.sync" => true,
        "llvm.inline_asm" => return model(Op(&sparse_assembly(op)?)),
        _ => return None,
    };
    let [m, n, k] = op.shape()?;
    let fragment = |group: usize, name: &str| {
        let first = op.group(group)?;
        let element = match (name, op.operand_type(first)) {
            ("", "f32") if group < 2 => Element::Tf32,
            ("", ty) => Element::named(ty)?,
            ("e3m2" | "e2m3" | "e2m1", _) if op.case("kind").ends_with("f8f6f4") => {
                Element::Padded(Format::named(name)?)
            }
            _ => Element::named(name)?,
        };
        Some(Fragment { element, first, words: op.group_words(group) })
    };
    let (a, b) = (fragment(0, op.case("multiplicandAPtxType"))?, fragment(1, op.case("multiplicandBPtxType"))?);
    let c = fragment(2, "")?;
    let (saturates, xors) = (op.case("intOverflowBehavior") == "satfinite", op.case("b1Op") == "xor_popc");
    if [m, n, k] == [8, 8, 4] && a.element == Element::Float(Format::F16) {
        return quad_pairs(op, [a, b, c]);
    }
    // The result may be of the other float type than the addend.
    let d = match op.0.results * 32 {
        elements if elements == m * n && c.element.bits() == 16 => {
            Fragment { element: Element::Float(Format::F32), ..c }
        }
        elements if elements < m * n => Fragment { element: Element::Float(Format::F16), ..c },
        _ => c,
    };
    let (metadata, selector) = (op.group(3).filter(|_| is_sparse), op.int("selector"));
    let scales = if op.flag("scales") { Some(Scales::of(op)?) } else { None };
    whole(move |_, calls| {
        let kept = if is_sparse { k / 2 } else { k };
        let mut left = a.gather(calls, Matrix::new(m, kept), |lane, index| left_position(m, a.element, lane, index));
        if let Some(word) = metadata {
            left = spread(&left, a.element, calls, word, selector.unwrap_or_else(|| calls[0].u32(word + 1) as usize));
        }
        let mut right = b.gather(calls, Matrix::new(k, n), |lane, index| {
            let (column, row) = left_position(8, b.element, lane, index);
            (row, column)
        });
        if let Some(scales) = scales {
            left.scale(|row, at| scales.get(calls, 0, row % 8, |pair| 2 * pair + row / 8, at * scales.count / k));
            right.scale(|at, column| scales.get(calls, 3, column, |lane| lane, at * scales.count / k));
        }
        let mut sums = c.gather(calls, Matrix::new(m, n), accumulator_position);
        match xors {
            true => sums.accumulate(&left, &right, |sum, a, b| sum + f64::from(a != b)),
            false => sums.add_product(&left, &right, a.element),
        }
        for (lane, &call) in calls.iter().enumerate() {
            d.write(call, saturates, |index| sums.get(accumulator_position(lane, index)));
        }
        Ok(())
    })
}

/// The scales of a product's blocks. Each side has three words: its scales, their first byte, and which lanes hold them.
#[derive(Clone, Copy)]
struct Scales {
    format: Format,
    /// For each row of A, and each column of B.
    count: usize,
    first: usize,
}

impl Scales {
    fn of(op: Op<'_>) -> Option<Self> {
        let count = match (op.case("scale_vec"), op.case("kind")) {
            ("1X", _) | ("", "mxf8f6f4") => 1,
            ("2X", _) | ("", "mxf4") => 2,
            ("4X", _) => 4,
            _ => return None,
        };
        let format = if op.case("scales") == "ue8m0" { Format::UE8M0 } else { Format::E4M3 };
        Some(Self { format, count, first: op.group(3).filter(|&first| op.0.types.len() == first + 6)? })
    }

    /// The `index`th scale that a quad holds for the side at this word. `lane` finds the holder from the selector.
    fn get(self, calls: &[Call; 32], side: usize, quad: usize, lane: impl Fn(usize) -> usize, index: usize) -> f64 {
        let word = self.first + side;
        let holder = calls[4 * quad + lane(calls[0].u32(word + 2) as usize) % 4];
        self.format.decode(holder.get(word) >> (8 * ((holder.u32(word + 1) as usize + index) % 4))).abs()
    }
}

/// The op that stands for the inline assembly which upstream makes of `nvgpu.mma.sp.sync`, such as
/// `mma.sp.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32 {d..},{a..},{b..},{c..},metadata,0x0;`.
fn sparse_assembly(op: Op<'_>) -> Option<Site> {
    let (name, operands) = op.0.attr("asm_string")?.strip_prefix("mma.sp.sync.aligned.")?.split_once(' ')?;
    let [shape, "row", "col", ref modifiers @ .., _, a, b, _] = name.split('.').collect::<Vec<_>>()[..] else {
        return None;
    };
    let mut groups: Vec<usize> = operands.split('}').skip(1).map(|list| list.matches('$').count()).collect();
    let selector = operands.rsplit_once("0x")?.1.trim_end_matches(';');
    groups.truncate(4);
    let site = Site { name: "nvvm.mma.sp.sync".into(), attrs: Vec::new(), groups, ..op.0.clone() };
    let site = site.with("shape", shape).with("multiplicandAPtxType", a).with("multiplicandBPtxType", b);
    Some(site.with("selector", selector).with("intOverflowBehavior", modifiers.concat()))
}

/// Puts the kept half of a sparse operand where its metadata says. That is in `word`, of the lanes that `selector` picks.
///
/// Each four bits give the places of two kept units among four. A unit is an element, half a `tf32`, or two 4-bit ones.
fn spread(kept: &Matrix, of: Element, calls: &[Call; 32], word: usize, selector: usize) -> Matrix {
    let unit = of.bits().clamp(8, 16);
    let row_bits = 2 * kept.columns * of.bits() / unit;
    let first_lane = selector * row_bits / 16;
    let mut dense = Matrix::new(16, 2 * kept.columns);
    for (row, column) in (0..16).flat_map(|row| (0..kept.columns).map(move |column| (row, column))) {
        let (index, within) = (column * of.bits() / unit, column * of.bits() % unit);
        let (lane, shift) = match (2 * index, unit) {
            (bit, 16) => (bit / 16, bit % 16 + row / 8 * 16),
            (bit, _) => (bit / 32 * 2 + row / 8, bit % 32),
        };
        let place = calls[row % 8 * 4 + (first_lane + lane) % 4].u32(word) as usize >> shift & 3;
        *dense.at((row, ((index / 2 * 4 + place) * unit + within) / of.bits())) = kept.get((row, column));
    }
    dense
}

/// `m8n8k4` on `f16` is four products, each by four lanes of the warp's lower half and four of its upper.
fn quad_pairs(op: Op<'_>, [a, b, c]: [Fragment; 3]) -> Option<Run> {
    let (a_by_rows, b_by_columns) = (op.case("layoutA") == "row", op.case("layoutB") == "col");
    let d = Fragment { element: Element::Float(if op.0.results == 8 { Format::F32 } else { Format::F16 }), ..c };
    let operand = |along_k: bool, lane: usize, index: usize| {
        if along_k { (lane, index) } else { (lane / 4 * 4 + index, lane % 4) }
    };
    let accumulator = |of: Fragment, lane: usize, index: usize| match of.element.bits() {
        16 => (lane, index),
        _ => (lane & 5 | index & 2, index & 5 | lane & 2),
    };
    whole(move |_, calls| {
        for pair in 0..4 {
            let calls: [Call; 8] = std::array::from_fn(|lane| calls[lane / 4 * 16 + pair * 4 + lane % 4]);
            let left = a.gather(&calls, Matrix::new(8, 4), |lane, index| operand(a_by_rows, lane, index));
            let right = b.gather(&calls, Matrix::new(4, 8), |lane, index| {
                let (column, row) = operand(b_by_columns, lane, index);
                (row, column)
            });
            let mut sums = c.gather(&calls, Matrix::new(8, 8), |lane, index| accumulator(c, lane, index));
            sums.add_product(&left, &right, a.element);
            (0..8).for_each(|lane| d.write(calls[lane], false, |index| sums.get(accumulator(d, lane, index))));
        }
        Ok(())
    })
}
