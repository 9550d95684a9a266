//! The quick way to check the usual arguments of a launch.
//!
//! The driver evicts our code from the CPU's caches in every launch, so each instruction and each branch here costs
//! several times what it would in a loop. What a kernel demands is therefore reduced, as it is loaded, to a mask and a
//! value for each word. This only ever accepts: whatever it turns down goes to [`Packed`](crate::arg::Packed), which
//! knows the exceptions and words the errors.

use std::mem::MaybeUninit;

use mosaic_abi::DType;
use mosaic_abi::artifact::{Access, Param, ParamType};

use crate::Arg;

/// The most words of a kernel that takes this way.
pub(crate) const MOST_WORDS: usize = 64;

struct Expected {
    dtype: DType,
    /// `None` for a scalar.
    rank: Option<usize>,
    is_written: bool,
    /// Whether the masks leave contiguity to be checked.
    needs_contiguity_check: bool,
}

pub(crate) struct Signature {
    params: Box<[Expected]>,
    /// For each word: the bits that are prescribed, and their values.
    rules: Box<[(u64, u64)]>,
}

impl Signature {
    /// `None` if the kernel has a parameter of a rarer kind, or too many.
    pub fn new(params: &[Param]) -> Option<Self> {
        const ANY: (u64, u64) = (0, 0);
        let mut rules = Vec::new();
        let expect = |param: &Param| match &param.ty {
            ParamType::Scalar(dtype) => {
                rules.push(ANY);
                Some(Expected { dtype: dtype.signless(), rank: None, is_written: false, needs_contiguity_check: false })
            }
            ParamType::Tensor(tensor) if tensor.offset.unwrap_or(0) == 0 => {
                let (rank, in_rows) = (tensor.shape.len(), (tensor.align / tensor.dtype.size()).max(1) as u64 - 1);
                rules.extend([ANY, (tensor.align.max(1) as u64 - 1, 0), ANY]);
                rules.extend(tensor.shape.iter().map(|size| size.map_or(ANY, |size| (u64::MAX, size as u64))));
                for (axis, stride) in tensor.strides.iter().enumerate() {
                    let low_bits = if axis + 1 < rank { in_rows } else { 0 };
                    rules.push(match stride.map(|stride| stride as u64) {
                        Some(stride) if stride & low_bits != 0 => return None,
                        Some(stride) => (u64::MAX, stride),
                        None => (low_bits, 0),
                    });
                }
                let needs_contiguity_check = tensor.contiguous && tensor.strides != [Some(1)];
                let is_written = tensor.access == Access::Write;
                Some(Expected { dtype: tensor.dtype.signless(), rank: Some(rank), is_written, needs_contiguity_check })
            }
            _ => None,
        };
        let params = params.iter().map(expect).collect::<Option<_>>()?;
        (rules.len() <= MOST_WORDS).then(|| Self { params, rules: rules.into() })
    }

    /// If the arguments are plainly right, and all are buffers of the device with this identity, writes their words and
    /// gives how many there are.
    #[inline]
    pub fn pack(&self, identity: usize, args: &[Arg<'_>], words: &mut [MaybeUninit<u64>; MOST_WORDS]) -> Option<usize> {
        if args.len() != self.params.len() {
            return None;
        }
        let (mut count, mut wrong) = (0, 0);
        let mut push = |word: u64| {
            let (mask, value) = self.rules[count];
            wrong |= (word & mask) ^ value;
            words[count % MOST_WORDS].write(word);
            count += 1;
        };
        for (arg, expected) in args.iter().zip(&self.params) {
            match arg {
                Arg::Scalar(value) if expected.rank.is_none() && value.dtype().signless() == expected.dtype => {
                    push(value.bits())
                }
                Arg::Tensor(view)
                    if expected.rank == Some(view.shape().len())
                        && view.dtype.signless() == expected.dtype
                        && view.owner == Some(identity)
                        && view.writable >= expected.is_written
                        && (!expected.needs_contiguity_check || view.memory.is_contiguous()) =>
                {
                    [view.address(), view.address(), 0].into_iter().for_each(&mut push);
                    view.shape().iter().for_each(|&size| push(size as u64));
                    view.strides().iter().for_each(|&stride| push(stride as u64));
                }
                _ => return None,
            }
        }
        (wrong == 0).then_some(count)
    }
}
