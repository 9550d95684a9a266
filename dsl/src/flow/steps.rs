use super::looping::{IntoIterate, Iterate, Loop};
use crate::{Int, IntoVal, Val, check};

/// A range with a run-time bound: what `a..b` is in a kernel when either end is a [`Val`].
#[derive(Clone, Copy, Debug)]
pub struct Steps<T>(Form<T>);

#[derive(Clone, Copy, Debug)]
enum Form<T> {
    Range(Val<T>, Val<T>),
    /// Counted apart from its items, so that a last step past the type's maximum cannot wrap around.
    Counted {
        first: Val<T>,
        stride: Val<T>,
        count: Val<u64>,
    },
}

impl<T: Int> Steps<T> {
    /// `start..end`
    #[track_caller]
    pub fn new(start: impl IntoVal<T>, end: impl IntoVal<T>) -> Self {
        Self(Form::Range(start.into_val(), end.into_val()))
    }

    /// `start..=end`
    #[track_caller]
    pub fn inclusive(start: impl IntoVal<T>, end: impl IntoVal<T>) -> Self {
        let (first, end) = (start.into_val(), end.into_val());
        let count = (end.cast::<u64>() - first.cast::<u64>()).saturating_add(1);
        Self(Form::Counted { first, stride: T::lit(1), count: first.le(end).select(count, 0) })
    }

    #[track_caller]
    fn counted(self) -> (Val<T>, Val<T>, Val<u64>) {
        match self.0 {
            Form::Range(start, end) => (start, T::lit(1), start.max(end).cast::<u64>() - start.cast::<u64>()),
            Form::Counted { first, stride, count } => (first, stride, count),
        }
    }

    /// Every `step`-th item, from the first. A step of zero is a failed check.
    #[track_caller]
    pub fn step_by(self, step: impl IntoVal<usize>) -> Self {
        let (first, stride, count) = self.counted();
        let step = step.into_val().cast::<u64>();
        if step.value.constant().is_none_or(|step| step == 0) {
            check(step.ne(0), "the step of a range is zero", &[]);
        }
        let count = count.eq(0).select(0, (count - 1).quotient(step.max(1)) + 1);
        Self(Form::Counted { first, stride: stride * step.cast::<T>(), count })
    }

    /// The same items, from the last to the first.
    #[track_caller]
    pub fn rev(self) -> Self {
        let (first, stride, count) = self.counted();
        Self(Form::Counted { first: first + stride * (count - 1).cast::<T>(), stride: stride.wrapping_neg(), count })
    }
}

impl<T: Int> IntoIterate for Steps<T> {
    type Iterate = Self;

    fn into_iterate(self) -> Self {
        self
    }
}

impl<T: Int> Iterate for Steps<T> {
    type Item = Val<T>;

    fn advance(&mut self, looping: &mut Loop) -> Option<Val<T>> {
        match self.0 {
            Form::Range(start, end) => looping.count(Some(start), end),
            Form::Counted { first, stride, count } => Some(first + stride * looping.count(None, count)?.cast::<T>()),
        }
    }
}
