//! `wmma`. The ISA does not say which lane holds which element, so here they are dealt out in row-major order, again
//! from the start if the fragment has room for more.

use super::matrix::{Element, Matrix};
use super::mma::Fragment;
use super::warp::whole;
use super::{Op, Run};
use crate::place::Access;
use crate::report::misuse;

#[derive(Clone, Copy)]
struct Shape {
    rows: usize,
    columns: usize,
    /// Elements in each lane.
    held: usize,
}

impl Shape {
    fn position(self, lane: usize, index: usize) -> (usize, usize) {
        let linear = (lane * self.held + index) % (self.rows * self.columns);
        (linear / self.columns, linear % self.columns)
    }
}

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    let name = op.name().strip_prefix("nvvm.wmma.")?;
    let (m, n, k) = (op.int("m")?, op.int("n")?, op.int("k")?);
    let operands = op.0.types.len();
    match name {
        "load" => {
            let (rows, columns) = match op.case("frag") {
                "a" => (m, k),
                "b" => (k, n),
                _ => (m, n),
            };
            access(op, true, rows, columns, op.0.results)
        }
        "store" => access(op, false, m, n, operands.checked_sub(2)?),
        "mma" => {
            let (input, output) = (Element::named(op.case("eltypeA"))?, Element::named(op.case("eltypeB"))?);
            let words = |elements: usize| if op.case("eltypeA") == "f16" { 8 } else { elements / 32 / input.packed() };
            let a = Fragment { element: input, first: 0, words: words(m * k) };
            let b = Fragment { element: input, first: a.words, words: words(k * n) };
            let c = Fragment { element: output, first: a.words + b.words, words: op.0.results };
            whole(move |_, calls| {
                let shape = |of: Fragment, rows, columns| Shape { rows, columns, held: of.words * of.element.packed() };
                let gather = |of: Fragment, rows, columns| {
                    of.gather(calls, Matrix::new(rows, columns), |lane, index| {
                        shape(of, rows, columns).position(lane, index)
                    })
                };
                let mut sums = gather(c, m, n);
                sums.add_product(&gather(a, m, k), &gather(b, k, n), input);
                for (lane, &call) in calls.iter().enumerate() {
                    c.write(call, false, |index| sums.get(shape(c, m, n).position(lane, index)));
                }
                Ok(())
            })
        }
        _ => None,
    }
}

/// A load or a store of a fragment of this many words. The address is the first operand, and the stride the last.
fn access(op: Op<'_>, loads: bool, rows: usize, columns: usize, words: usize) -> Option<Run> {
    let element = Element::named(op.case("eltype")).filter(|element| element.bits() >= 8)?;
    let (size, packed, by_rows) = (element.bits() / 8, element.packed(), op.case("layout") == "row");
    let shape = Shape { rows, columns, held: words * packed };
    let (lines, length) = if by_rows { (rows, columns) } else { (columns, rows) };
    // The ISA asks for more, up to a whole fragment; this much is what the instructions that implement it need.
    let align = if size == 8 { 8 } else { 4 };
    let access = if loads { Access::read(op.space(0), align) } else { Access::write(op.space(0), align) };
    whole(move |cluster, calls| {
        let (address, stride) = (calls[0].get(0), calls[0].u32(calls[0].inputs - 1));
        if calls.iter().any(|call| call.get(0) != address || call.u32(call.inputs - 1) != stride) {
            return Err(misuse("all lanes must give a wmma load or store the same address and stride"));
        }
        let mut places = Vec::with_capacity(lines);
        for (line, call) in calls.iter().enumerate().take(lines) {
            let start = address.wrapping_add((line * size) as u64 * u64::from(stride));
            places.push(cluster.touch(cluster.actor(call.thread, call.site), access, start, length * size)?);
        }
        for (lane, call) in calls.iter().enumerate() {
            for word in 0..words {
                let parts = (0..packed).map(|part| match shape.position(lane, word * packed + part) {
                    (row, column) if by_rows => (places[row], column * size, 8 * size * part),
                    (row, column) => (places[column], row * size, 8 * size * part),
                });
                if loads {
                    call.set(word, parts.map(|(line, at, shift)| line.load(at, size) << shift).sum::<u64>());
                } else {
                    parts.for_each(|(line, at, shift)| line.store(at, size, call.get(1 + word) >> shift));
                }
            }
        }
        cluster.synchronize(calls.iter().map(|call| call.thread));
        Ok(())
    })
}
