//! Which launches share a choice.

use std::fmt;

use mosaic_abi::DType;
use mosaic_runtime::Arg;
use smallvec::SmallVec;

/// What the fastest candidate is taken to depend on. Making one allocates only past 24 parts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Class(SmallVec<[Part; 24]>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Part {
    /// A number of the user's own class.
    Own(usize),
    Flag(bool),
    /// A tensor's size along an axis, rounded up.
    Size(usize),
    /// The end of a tensor: its innermost axis with the stride 1, and whether its rows start at multiples of 16 bytes.
    Layout {
        dense_axis: Option<u8>,
        is_aligned: bool,
    },
}

impl Class {
    #[inline]
    pub fn new(own: Option<&[usize]>, args: &[Arg<'_>]) -> Self {
        if let Some(numbers) = own {
            return Self(numbers.iter().copied().map(Part::Own).collect());
        }
        let mut parts = SmallVec::new();
        for arg in args {
            match arg {
                Arg::Scalar(value) if value.dtype() == DType::Bool => parts.push(Part::Flag(value.bits() != 0)),
                Arg::Tensor(view) => {
                    let (mut dense_axis, mut bits) = (None, view.address() as usize);
                    for (axis, (&size, &stride)) in view.shape().iter().zip(view.strides()).enumerate() {
                        parts.push(Part::Size(if size == 0 { 0 } else { size.next_power_of_two() }));
                        match stride {
                            _ if size <= 1 => {}
                            1 => dense_axis = Some(axis as u8),
                            _ => bits |= stride.unsigned_abs().wrapping_mul(view.dtype().size()),
                        }
                    }
                    parts.push(Part::Layout { dense_axis, is_aligned: bits % 16 == 0 });
                }
                _ => {}
            }
        }
        Self(parts)
    }
}

/// The form in which a tuning file has it, such as `128x4096:1a true 1024:-u`.
impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, part) in self.0.iter().enumerate() {
            f.write_str(match (at.checked_sub(1).map(|last| self.0[last]), part) {
                (Some(Part::Size(_)), Part::Size(_)) => "x",
                (Some(Part::Size(_)) | None, _) => "",
                _ => " ",
            })?;
            match part {
                Part::Own(number) | Part::Size(number) => write!(f, "{number}")?,
                Part::Flag(flag) => write!(f, "{flag}")?,
                Part::Layout { dense_axis, is_aligned } => {
                    let axis = dense_axis.map_or("-".into(), |axis| axis.to_string());
                    write!(f, ":{axis}{}", if *is_aligned { 'a' } else { 'u' })?;
                }
            }
        }
        Ok(())
    }
}
