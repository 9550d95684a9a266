//! Ordinary host memory that kernels may use for a while.

use std::ops::Range;
use std::sync::Mutex;

use crate::error::{give_back, lock};
use crate::{Arg, Result, Stream};

/// Unregisters its ranges when it is dropped, also by a panic.
struct Loan<'a> {
    stream: &'a Stream,
    starts: Vec<u64>,
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        for &start in &self.starts {
            give_back(|| self.stream.device().backend().unregister_host(start));
        }
    }
}

impl Stream {
    /// Lets kernels reach the tensors in `args`, which are ordinary host memory, while `submit` runs. It then waits for
    /// the stream, so it reports a check that failed. This is how the simulator runs on another library's arrays.
    ///
    /// A byte can be lent only once at a time, so these calls take turns, and `submit` must not make another.
    ///
    /// # Safety
    /// The tensors stay allocated during the call.
    pub unsafe fn with_host_memory<T>(&self, args: &[Arg<'_>], submit: impl FnOnce() -> Result<T>) -> Result<T> {
        static TURN: Mutex<()> = Mutex::new(());
        self.refuse_while_recording("with_host_memory")?;
        let _turn = lock(&TURN);
        let mut loan = Loan { stream: self, starts: Vec::new() };
        for span in merged_spans(args) {
            // SAFETY: the caller's promise, and the loan ends with this call.
            unsafe { self.device().backend().register_host(span.start, (span.end - span.start) as usize)? };
            loan.starts.push(span.start);
        }
        let submitted = submit();
        let ended = self.synchronize();
        submitted.and_then(|value| ended.map(|()| value))
    }
}

fn merged_spans(args: &[Arg<'_>]) -> Vec<Range<u64>> {
    let span = |arg: &Arg<'_>| if let Arg::Tensor(view) = arg { view.memory.span() } else { 0..0 };
    let mut spans: Vec<_> = args.iter().map(span).filter(|span| !span.is_empty()).collect();
    spans.sort_by_key(|span| span.start);
    spans.dedup_by(|next, last| {
        let overlaps = next.start < last.end;
        if overlaps {
            last.end = last.end.max(next.end);
        }
        overlaps
    });
    spans
}
