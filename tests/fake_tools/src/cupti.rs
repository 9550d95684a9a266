//! CUPTI 12.4 Update 1, with its fault: no module-profiled event until the activity API has been on once.
//!
//! The fake driver calls [`fake_cupti_submit`] for each launch. Every kernel is called `touch`, and takes 2 µs.

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, MutexGuard};

const KERNEL: u32 = 10;
const RECORD_WORDS: usize = 26;

type Callback = extern "C" fn(usize, u32, u32, *const c_void);
type Requested = extern "C" fn(&mut *mut u32, &mut usize, &mut usize);
type Completed = extern "C" fn(usize, u32, *mut u32, usize, usize);

struct State {
    callback: Option<Callback>,
    buffers: Option<(Requested, Completed)>,
    /// A bit for each domain, and for each kind of activity, that is on.
    domains: u64,
    kinds: u64,
    activity_has_been_on: bool,
    records: Vec<[u32; 2 * RECORD_WORDS]>,
    dropped: usize,
    calls: u32,
    now: u32,
}

fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State {
        callback: None,
        buffers: None,
        domains: 0,
        kinds: 0,
        activity_has_been_on: false,
        records: Vec::new(),
        dropped: 0,
        calls: 0,
        now: 1000,
    });
    STATE.lock().unwrap()
}

macro_rules! functions {
    ($($name:ident($($param:ident: $ty:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($param: $ty),*) -> c_int {
            $body;
            0
        }
    )*};
}

functions! {
    cuptiGetVersion(version: &mut u32) { *version = 22; }
    cuptiGetResultString(_code: c_int, text: &mut *const c_char) { *text = c"CUPTI_ERROR_FAKE".as_ptr(); }
    cuptiGetTimestamp(time: &mut u64) { *time = state().now.into(); }
    cuptiGetContextId(_context: usize, id: &mut u32) { *id = 1; }
    cuptiGetStreamIdEx(_context: usize, stream: usize, _is_per_thread: u8, id: &mut u32) { *id = stream as u32; }
    cuptiSubscribe(_handle: usize, callback: Callback) {
        if state().callback.is_some() {
            return 39;
        }
        state().callback = Some(callback);
    }
    cuptiFinalize() { state().activity_has_been_on = false; }
    cuptiUnsubscribe() { state().callback = None; }
    cuptiEnableDomain(on: u32, _handle: usize, domain: u32) {
        let mut state = state();
        state.domains = state.domains & !(1 << domain) | u64::from(on) << domain;
    }
    cuptiActivityRegisterCallbacks(requested: Requested, completed: Completed) { state().buffers = Some((requested, completed)); }
    cuptiActivityEnable(kind: u32) {
        let mut state = state();
        (state.kinds, state.activity_has_been_on) = (state.kinds | 1 << kind, true);
    }
    cuptiActivityDisable(kind: u32) { state().kinds &= !(1 << kind); }
    cuptiActivityGetNumDroppedRecords(_context: usize, _stream: u32, count: &mut usize) { *count = std::mem::take(&mut state().dropped); }
    cuptiActivityFlushAll() {
        let records = std::mem::take(&mut state().records).concat();
        let buffers = state().buffers.filter(|_| !records.is_empty());
        if let Some((requested, completed)) = buffers {
            let (mut buffer, mut bytes) = (std::ptr::null_mut(), 0);
            requested(&mut buffer, &mut bytes, &mut 0);
            assert!(4 * records.len() <= bytes && (buffer as usize).is_multiple_of(8));
            // SAFETY: the buffer has room.
            unsafe { buffer.copy_from(records.as_ptr(), records.len()) };
            completed(0, 0, buffer, bytes, 4 * records.len());
        }
    }
    cuptiActivityGetNextRecord(buffer: usize, used: usize, record: &mut usize) {
        *record = if *record == 0 { buffer } else { *record + 8 * RECORD_WORDS };
        if *record >= buffer + used {
            return 12;
        }
    }
    fake_cupti_drop(count: usize) { state().dropped += count; }
}

/// Whether anything has been left switched on.
#[unsafe(no_mangle)]
extern "C" fn fake_cupti_is_in_use() -> bool {
    let state = state();
    state.callback.is_some() || state.domains != 0 || state.kinds != 0
}

#[unsafe(no_mangle)]
extern "C" fn fake_cupti_submit(stream: usize, is_graph: bool) {
    let (mut state, name) = (state(), c"touch".as_ptr() as usize);
    (state.calls, state.now) = (state.calls + 1, state.now + 5000);
    if state.kinds >> KERNEL & 1 == 1 {
        // By their offsets in `CUpti_ActivityKernel9`.
        let fields =
            [(0, KERNEL), (4, 24 << 16), (16, state.now), (24, state.now + 2000), (44, 1), (48, stream as u32)];
        let sizes = (52..).step_by(4).zip([3, 1, 1, 64, 1, 1, 100, 28]);
        let rest = [(92, state.calls), (104, name as u32), (108, (name >> 32) as u32), (144, is_graph.into())];
        let mut record = [0; 2 * RECORD_WORDS];
        fields.into_iter().chain(sizes).chain(rest).for_each(|(offset, value)| record[offset / 4] = value);
        state.records.push(record);
    }
    let State { callback, domains, calls, activity_has_been_on, .. } = *state;
    drop(state);
    let tell = |domain: u32, id, data: &[usize]| {
        callback.filter(|_| domains >> domain & 1 == 1).inspect(|call| call(0, domain, id, data.as_ptr().cast()));
    };
    let (function, result) = (if is_graph { c"cuGraphLaunch" } else { c"cuLaunchKernelEx" }.as_ptr() as usize, 0);
    let call = |site| tell(1, 0, &[site, function, 0, &raw const result as usize, name, 0, 0, 0, calls as usize]);
    call(0);
    if activity_has_been_on {
        tell(3, 8, &[1, 0, 0]);
    }
    call(1);
}
