//! The tensor-core ops that upstream cannot lower, or crashes on: work on the elements of a `gpu.mma_matrix`, and
//! `nvgpu.mma.sync` on bf16.

use crate::Result;
use crate::ir::{Attr, Builder, Op, Type, Value};

/// How a thread's part of a `gpu.mma_matrix` lies in registers.
struct Fragment {
    element: Type,
    /// An element, or a pair of them.
    register: Type,
    count: usize,
}

impl Fragment {
    fn of(b: Builder<'_>, op: Op, matrix: Type) -> Result<Self> {
        let spelling = matrix.to_string();
        let element = spelling.split(',').next().and_then(|shaped| shaped.rsplit('x').next()).unwrap_or_default();
        let (register, count) = match (element, spelling.contains("COp")) {
            ("f16", is_sum) => ("vector<2xf16>", if is_sum { 4 } else { 8 }),
            ("f32" | "i32", true) => (element, 8),
            _ => return Err(op.unsupported(format!("`{}` cannot reach the elements of {matrix}", op.name()))),
        };
        Ok(Self { element: b.cx.ty(element), register: b.cx.ty(register), count })
    }

    fn elements(&self, b: Builder<'_>, matrix: Value) -> Vec<Value> {
        let registers = b.fields(b.reinterpret(matrix, b.cx.struct_type(self.register, self.count)));
        if self.register == self.element {
            registers
        } else {
            registers.into_iter().flat_map(|pair| [0, 1].map(|lane| b.lane(pair, lane))).collect()
        }
    }

    fn matrix(&self, b: Builder<'_>, elements: &[Value], ty: Type) -> Value {
        let register = |elements: &[Value]| match *elements {
            [low, high] => b.with_lane(b.with_lane(b.zero(self.register), 0, low), 1, high),
            _ => elements[0],
        };
        let registers: Vec<Value> = elements.chunks(self.register.lanes() as usize).map(register).collect();
        b.reinterpret(b.aggregate(&registers, b.cx.struct_type(self.register, self.count)), ty)
    }
}

pub(super) fn elementwise(b: Builder<'_>, op: Op) -> Result<()> {
    let (kind, ty) = (op.attr("opType").map(Attr::case).unwrap_or_default(), op.result(0).ty());
    let result = Fragment::of(b, op, ty)?;
    let operands = op.operands().into_iter().map(|matrix| Ok(Fragment::of(b, op, matrix.ty())?.elements(b, matrix)));
    let operands = operands.collect::<Result<Vec<_>>>()?;
    let (name, arity) = match kind.as_str() {
        "maxf" | "minf" => (format!("{}imumf", &kind[..3]), 2),
        "divs" | "divu" => (format!("{kind}i"), 2),
        "negatef" => ("negf".into(), 1),
        "negates" => ("subi".into(), 1),
        "extf" | "truncf" => (kind.clone(), 1),
        _ => (kind.clone(), 2),
    };
    let (count, is_cast) =
        (result.count * result.register.lanes() as usize, ["extf", "truncf"].contains(&kind.as_str()));
    let fits = |elements: &Vec<Value>| {
        elements.len() == count
            && elements[0].ty().float_width().is_some() == kind.ends_with('f')
            && (elements[0].ty() == result.element) != is_cast
    };
    if operands.len() != arity
        || !operands.iter().all(fits)
        || result.element.float_width().is_some() != kind.ends_with('f')
    {
        return Err(op.invalid(format!("`{kind}` cannot make {ty} from these {} operands", operands.len())));
    }
    let name = format!("arith.{name}");
    let element = |at: usize| {
        let zero = (kind == "negates").then(|| b.zero(result.element));
        b.value(
            &name,
            &zero.into_iter().chain(operands.iter().map(|elements| elements[at])).collect::<Vec<_>>(),
            result.element,
        )
    };
    op.replace_with(&[result.matrix(b, &(0..count).map(element).collect::<Vec<_>>(), ty)]);
    Ok(())
}

/// Reads or replaces one of the elements that the thread holds.
pub(super) fn thread_local(b: Builder<'_>, op: Op) -> Result<()> {
    let is_insert = op.name().contains("insert");
    let &[matrix, index] = &op.operands()[usize::from(is_insert)..] else {
        return Err(op.unsupported(format!("`{}` takes exactly one index here", op.name())));
    };
    let (fragment, index) = (Fragment::of(b, op, matrix.ty())?, b.index_to("i32", index));
    let elements = fragment
        .elements(b, matrix)
        .into_iter()
        .zip(0..)
        .map(|(element, at)| (element, b.compare("eq", index, b.i32(at))));
    op.replace_with(&[match is_insert {
        true => fragment.matrix(
            b,
            &elements.map(|(old, is_it)| b.select(is_it, op.operand(0), old)).collect::<Vec<_>>(),
            matrix.ty(),
        ),
        false => elements.fold(b.zero(fragment.element), |found, (element, is_it)| b.select(is_it, element, found)),
    }]);
    Ok(())
}

pub(super) fn mma_sync_bf16(b: Builder<'_>, op: Op) -> Result<()> {
    let (cx, ty) = (b.cx, op.result(0).ty());
    let depth = op
        .attr("mmaShape")
        .and_then(Attr::ints)
        .filter(|shape| matches!(shape[..], [16, 8, 8 | 16]) && ty == cx.ty("vector<2x2xf32>"));
    let depth = depth
        .ok_or_else(|| op.unsupported("on bf16, `nvgpu.mma.sync` takes the shape 16x8x8 or 16x8x16, and f32 sums"))?[2];
    let flat = |value: Value| {
        b.value("vector.shape_cast", &[value], cx.vector_type(value.ty().element(), value.ty().lanes() as usize))
    };
    let [left, right, sums] = [(0, "i32", 2), (1, "i32", 2), (2, "f32", 1)].map(|(at, word, per_word)| {
        let count = op.operand(at).ty().lanes() / per_word;
        let words = b.bitcast(flat(op.operand(at)), cx.vector_type(cx.ty(word), count as usize));
        (0..count).map(|lane| b.lane(words, lane)).collect::<Vec<_>>()
    });
    let after = b.mma_sync("bf16", depth as usize, [left, right], &sums);
    let whole = after
        .into_iter()
        .zip(0..)
        .fold(b.zero(cx.ty("vector<4xf32>")), |whole, (sum, lane)| b.with_lane(whole, lane, sum));
    op.replace_with(&[b.value("vector.shape_cast", &[whole], ty)]);
    Ok(())
}

impl Builder<'_> {
    /// One 16x8 `mma.sync` on the words of a fragment of A and of one of B.
    pub fn mma_sync(self, ptx_type: &str, depth: usize, words: [Vec<Value>; 2], sums: &[Value]) -> Vec<Value> {
        let b = self;
        let operand = b.cx.ty(if ptx_type == "f16" { "vector<2xf16>" } else { "i32" });
        let [left, right] =
            words.map(|words| words.into_iter().map(|word| b.bitcast(word, operand)).collect::<Vec<_>>());
        let mma = b
            .op("nvvm.mma.sync")
            .operand_groups(&[&left, &right, sums])
            .attr_text("shape", &format!("#nvvm.shape<m = 16, n = 8, k = {depth}>"))
            .attr_text("layoutA", "#nvvm.mma_layout<row>")
            .attr_text("layoutB", "#nvvm.mma_layout<col>")
            .attr_text("multiplicandAPtxType", &format!("#nvvm.mma_type<{ptx_type}>"))
            .attr_text("multiplicandBPtxType", &format!("#nvvm.mma_type<{ptx_type}>"));
        let mma = if ptx_type == "s8" {
            mma.attr_text("intOverflowBehavior", "#nvvm.mma_int_overflow<wrapped>")
        } else {
            mma
        };
        b.fields(mma.value(b.cx.struct_type(sums[0].ty(), 4)))
    }
}
