//! The loads and stores of a loop.

use crate::device::effects::written_by;
use crate::ir::{Attr, Op, Value};
use crate::passes::vector::axes_of_vector;

pub(super) struct Access {
    pub op: Op,
    pub memref: Value,
    /// Of the first element. There are none if the op may reach any element.
    pub indices: Option<Vec<Value>>,
    /// How many elements it covers along each axis.
    pub extents: Vec<i64>,
    pub writes: bool,
}

impl Access {
    pub fn of(op: Op) -> Option<Self> {
        const WORDS: [&str; 6] = ["load", "store", "atomic_rmw", "transfer_", "gather", "scatter"];
        let operands = WORDS.iter().any(|word| op.name().contains(word)).then(|| op.operands())?;
        let at = operands.iter().position(|it| it.ty().is_memref())?;
        let (memref, rank) = (operands[at], operands[at].ty().shape().len());
        let is_indirect = ["gather", "scatter"].iter().any(|word| op.name().contains(word));
        let indices = operands.get(at + 1..=at + rank).filter(|_| !is_indirect).map(<[Value]>::to_vec);
        let mut types = op.results().into_iter().chain(operands).map(Value::ty);
        let vector = types.find(|ty| ty.is_vector()).filter(|_| !memref.ty().element().is_vector());
        let (sizes, mut extents) = (vector.map(|ty| ty.shape()).unwrap_or_default(), vec![1; rank]);
        for (axis, size) in axes_of_vector(op, rank, sizes.len()).into_iter().zip(sizes) {
            axis.into_iter().for_each(|axis| extents[axis] = size.unwrap_or(1));
        }
        Some(Self { op, memref, indices, extents, writes: written_by(op).is_some() })
    }

    pub fn all_in(op: Op) -> Vec<Self> {
        op.walk().into_iter().filter_map(Self::of).collect()
    }

    pub fn is_atomic(&self) -> bool {
        self.op.name().contains("atomic")
    }
}

/// A constant, or else a value.
pub(super) type Number = Result<i64, Value>;

/// One axis of the memref that a view is taken of.
pub(super) struct SourceAxis {
    pub offset: Number,
    pub stride: Number,
    /// The view's axis that runs along it.
    pub own: Option<usize>,
}

/// The memref that this one is a slice or a cast of, and its axes.
pub(super) fn source_of(memref: Value) -> Option<(Value, Vec<SourceAxis>)> {
    let view = memref.definer().filter(|op| matches!(op.name(), "memref.subview" | "memref.cast"))?;
    let source = Some(view.operand(0)).filter(|it| it.ty().is_memref())?;
    if view.name() == "memref.cast" {
        let same = |axis: usize| SourceAxis { offset: Ok(0), stride: Ok(1), own: Some(axis) };
        return Some((source, (0..source.ty().shape().len()).map(same).collect()));
    }
    let [offsets, sizes, strides] =
        [("static_offsets", 1), ("static_sizes", 2), ("static_strides", 3)].map(|(name, group)| {
            let mut operands = view.operand_groups()[group].clone().into_iter();
            let number = |fixed: i64| (fixed == i64::MIN).then(|| operands.next()).flatten().map_or(Ok(fixed), Err);
            view.attr(name).and_then(Attr::ints).unwrap_or_default().into_iter().map(number).collect::<Vec<Number>>()
        });
    // Which of several axes of size 1 are dropped does not matter, since the index along each is 0.
    let mut kept = memref.ty().shape().into_iter().enumerate().peekable();
    let axis = |((offset, size), stride): ((Number, Number), Number)| {
        let own = kept.next_if(|&(_, own)| size != Ok(1) || own == Some(1)).map(|(axis, _)| axis);
        SourceAxis { offset, stride, own: own.filter(|_| size != Ok(1)) }
    };
    Some((source, offsets.into_iter().zip(sizes).zip(strides).map(axis).collect()))
}
