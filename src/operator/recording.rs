//! A plan's launches as data, in which a tensor is a place in one of the call's arguments or in its scratch memory.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use mosaic_runtime::{Arg, Grid, RawView};
use serde::{Deserialize, Serialize};

use super::error::invalid;
use super::kernels::Code;
use super::plan::Sink;
use super::target::Target;
use super::{Operand, Operator, Plan, Result, VECTOR_BYTES, Value};
use crate::DType;

/// A placeholder address has its slot above these bits, and starts in the middle of their range.
const SLOT_SHIFT: u32 = 52;
const MIDDLE: u64 = 1 << (SLOT_SHIFT - 1);
const SCRATCH_ALIGNMENT: usize = 256;

/// An argument of a recorded launch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Recorded {
    Scalar(DType, u64),
    Tensor {
        /// The position of the call's tensor that it is part of, or `None` for scratch memory.
        slot: Option<usize>,
        /// Bytes from that one's first element.
        offset: i64,
        dtype: DType,
        shape: Vec<usize>,
        strides: Vec<isize>,
        is_writable: bool,
    },
}

#[derive(Debug)]
pub(super) struct Launch {
    pub code: Arc<Code>,
    pub grid: Grid,
    pub args: Vec<Recorded>,
}

#[derive(Debug, Default)]
pub(crate) struct Recording {
    pub(super) launches: Vec<Launch>,
    pub scratch_bytes: usize,
}

struct Recorder<'a> {
    /// The call's values, with placeholders for their tensors.
    values: &'a [Value<Operand<'a>>],
    recording: RefCell<Recording>,
    scratch_in_use: Cell<usize>,
}

/// Slot 0 is the scratch memory.
fn origin(slot: Option<usize>) -> u64 {
    (slot.map_or(0, |slot| slot as u64 + 1) << SLOT_SHIFT) + MIDDLE
}

impl Recording {
    /// Plans a call that has a value for each parameter. Of its addresses, only the alignment counts.
    pub fn new<'v>(target: &dyn Target, operator: &Operator, values: &'v [Value<Operand<'_>>]) -> Result<Self> {
        let placeholder = |(at, tensor): (usize, &'v Operand<'_>)| {
            let (view, is_written) = (tensor.raw(), operator.schema().parameters().get(at)?.is_written());
            let address = origin(Some(at)) + view.address() % VECTOR_BYTES as u64;
            let is_writable = is_written && view.is_writable();
            Some(RawView::placeholder(address, view.dtype(), view.shape(), view.strides(), is_writable).into())
        };
        let placeholders: Vec<_> =
            values.iter().enumerate().map(|(at, value)| value.with_tensor(|it| placeholder((at, it)))).collect();
        let recorder = Recorder { values: &placeholders, recording: RefCell::default(), scratch_in_use: Cell::new(0) };
        Plan::call((target, &recorder), operator, &placeholders)?;
        Ok(recorder.recording.into_inner())
    }
}

impl Recorded {
    /// It as an argument, where `base` gives the tensor of a slot.
    ///
    /// # Safety
    /// Those have the types, shapes and strides that it was recorded with.
    #[inline]
    pub unsafe fn relocated<'a>(&'a self, base: impl Fn(Option<usize>) -> RawView<'a>) -> Arg<'a> {
        match self {
            &Self::Scalar(dtype, bits) => Arg::Scalar(mosaic_runtime::Scalar::from_bits(dtype, bits)),
            // SAFETY: the caller's promise; a plan can only narrow a view.
            Self::Tensor { slot, offset, dtype, shape, strides, is_writable } => unsafe {
                Arg::Tensor(base(*slot).part(*offset, *dtype, shape, strides, *is_writable))
            },
        }
    }
}

impl Recorder<'_> {
    /// The slot that a view lies in, and its distance from that one's first element.
    fn locate(&self, view: &RawView<'_>) -> Option<(Option<usize>, u64)> {
        if view.shape().contains(&0) {
            return Some((None, 0));
        }
        let slot = ((view.address() >> SLOT_SHIFT) as usize).checked_sub(1);
        let scratch = [self.scratch_in_use.get()];
        let whole = match slot {
            Some(slot) => self.values.get(slot)?.tensor()?.raw(),
            None => RawView::placeholder(origin(None), DType::U8, &scratch, &[1], true),
        };
        let (inner, outer) = (view.span(), whole.span());
        let fits = outer.start <= inner.start && inner.end <= outer.end && whole.is_writable() >= view.is_writable();
        (view.is_placeholder() && fits).then(|| (slot, view.address().wrapping_sub(whole.address())))
    }

    fn record(&self, arg: &Arg<'_>) -> Result<Recorded> {
        let located = match arg {
            Arg::Scalar(value) => return Ok(Recorded::Scalar(value.dtype(), value.bits())),
            Arg::Tensor(view) => self.locate(view).zip(Some(view)),
            _ => None,
        };
        let ((slot, offset), view) = located
            .ok_or_else(|| invalid("a plan's launches take only numbers, its own tensors and its scratch memory"))?;
        let (dtype, shape, strides) = (view.dtype(), view.shape().to_vec(), view.strides().to_vec());
        Ok(Recorded::Tensor { slot, offset: offset as i64, dtype, shape, strides, is_writable: view.is_writable() })
    }
}

impl Sink for Recorder<'_> {
    fn launch(&self, code: &Arc<Code>, grid: Grid, args: &[Arg<'_>]) -> Result<()> {
        let args = args.iter().map(|arg| self.record(arg)).collect::<Result<_>>()?;
        self.recording.borrow_mut().launches.push(Launch { code: code.clone(), grid, args });
        Ok(())
    }

    fn scratch(&self, bytes: usize) -> Result<Operand<'_>> {
        let start = self.scratch_in_use.get().next_multiple_of(SCRATCH_ALIGNMENT);
        let end = start.saturating_add(bytes);
        if end as u64 >= MIDDLE {
            return Err(invalid(format!("no GPU has {bytes} bytes of scratch memory")));
        }
        self.scratch_in_use.set(end);
        let mut recording = self.recording.borrow_mut();
        recording.scratch_bytes = recording.scratch_bytes.max(end);
        // SAFETY: no device takes a placeholder.
        Ok(unsafe {
            Operand::unbound(RawView::placeholder(origin(None) + start as u64, DType::U8, &[bytes], &[1], true))
        })
    }

    fn scoped(&self, step: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let before = self.scratch_in_use.get();
        step()?;
        self.scratch_in_use.set(before);
        Ok(())
    }
}
