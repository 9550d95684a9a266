//! Puts a profile together from CUPTI's records or the simulator's, and from what we noted as we submitted the work.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use libloading::Library;
use mosaic_process::lock;
use mosaic_runtime::Result;
use mosaic_runtime::hooks::{self, KnownKernel, Multiprocessor, Name};

use super::cupti::activity::Collected;
use super::cupti::records::{Place, Record};
use super::data::spill_bytes;
use super::occupancy::{H100, occupancy};
use super::session::{Seen, Session, Simulated};
use super::{Activity, HostRange, KernelRun, Profile, Work};

/// An activity, the stamp of its regions, and what ran it.
type Found = (Activity, u64, Option<Multiprocessor>);

/// `traced` has CUPTI's records, and the time on its clock at the session's start.
pub(crate) fn profile(session: &Session, traced: Option<(Collected, u64)>) -> Result<Profile> {
    let (seen, host) = (std::mem::take(&mut *lock(&session.seen)), session.ranges.take());
    let mut profile = Profile {
        device: session.device.name(),
        context: session.device.context_name(),
        is_simulated: traced.is_none(),
        accesses: session.patterns.take_all(),
        dropped_records: seen.dropped + host.dropped,
        ..Profile::default()
    };
    let found = match traced {
        Some((Collected { records, dropped, .. }, origin)) => {
            let (count, found) = (records.len(), from_cupti(&seen, records, origin));
            profile.dropped_records += dropped + (count - found.len()) as u64;
            found
        }
        None => from_simulator(session, seen.simulated),
    };
    if profile.dropped_records > 0 {
        let (count, most) = (profile.dropped_records, session.options.records);
        let remedy = format!("profile less work, wait for all of it, or raise the limit of {most} records");
        profile.warnings.push(format!("{count} records were dropped; {remedy}"));
    }
    add_activities(&mut profile, session, found)?;

    for span in host.spans {
        let start = span.start.max(session.start);
        profile.ranges.push(HostRange {
            kind: span.kind,
            name: span.name,
            thread: span.thread.1,
            start: start - session.start,
            duration: span.end - start,
            thread_number: span.thread.0,
            correlation: span.correlation,
        });
    }
    profile.ranges.sort_by_key(|range| (range.start, std::cmp::Reverse(range.duration)));
    profile.activities.sort_by_key(|activity| activity.start);
    Ok(profile)
}

/// Gives kernels their occupancy and their regions.
fn add_activities(profile: &mut Profile, session: &Session, found: Vec<Found>) -> Result<()> {
    let buffers = std::mem::take(&mut *lock(&session.buffers));
    let stamped: HashMap<u64, _> = buffers.launches.values().flatten().map(|it| (it.params.stamp, it)).collect();
    profile.warnings.extend(buffers.warnings);
    let mut longest = 0;
    for (mut activity, stamp, multiprocessor) in found {
        if let Work::Kernel(run) = &mut activity.work {
            run.occupancy = multiprocessor.and_then(|multiprocessor| occupancy(multiprocessor, run));
            if let Some(recorded) = stamped.get(&stamp) {
                let timing = multiprocessor.filter(|_| !profile.is_simulated).map(|it| (activity.start, it.kilohertz));
                let decoded = recorded.decode(timing)?;
                profile.dropped_regions += decoded.dropped;
                (run.regions, longest) = (decoded.spans, decoded.longest.max(longest));
            }
        }
        if activity.device != session.device.info().ordinal {
            profile.other_devices.entry(activity.device).or_insert_with(|| Name::of_device(activity.device));
        }
        profile.activities.push(activity);
    }
    if profile.dropped_regions > 0 {
        let (count, capacity) = (profile.dropped_regions, session.options.region_capacity);
        let remedy = format!("raise the region capacity from {capacity} to {longest}");
        profile.warnings.push(format!("the buffer for regions was full, so {count} passes are missing; {remedy}"));
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum StreamKey {
    Ours(*const Name),
    Foreign(Place),
}

/// Numbers the streams as they appear, and reads each name once.
#[derive(Default)]
struct Streams(HashMap<StreamKey, (usize, Arc<str>)>);

impl Streams {
    fn get(&mut self, key: StreamKey, name: impl FnOnce() -> String) -> (usize, Arc<str>) {
        let next = self.0.len();
        self.0.entry(key).or_insert_with(|| (next, name().into())).clone()
    }
}

fn from_simulator(session: &Session, simulated: Vec<Simulated>) -> Vec<Found> {
    // The names stay alive meanwhile, so that no two have one address.
    let _names: Vec<_> = simulated.iter().map(|it| it.stream.clone()).collect();
    let mut streams = Streams::default();
    let convert = |Simulated { work, stream, times: [start, end], in_graph, stamp }| {
        let key = StreamKey::Ours(stream.as_ref().map_or(std::ptr::null(), Arc::as_ptr));
        let (stream_number, stream) = streams.get(key, || stream.map_or("default stream".into(), |name| name.get()));
        let (start, duration) = (start - session.start, end - start);
        let activity =
            Activity { work, device: 0, stream, start, duration, in_graph, stream_number, correlation: None };
        (activity, stamp, Some(H100))
    };
    simulated.into_iter().map(convert).collect()
}

fn from_cupti(seen: &Seen, records: Vec<Record>, origin: u64) -> Vec<Found> {
    let submission = |record: &Record| seen.submissions.get(&record.correlation);
    // Another library's work on a stream that we have used gets that stream's name too.
    let direct = records.iter().filter(|record| !record.in_graph);
    let named: HashMap<Place, &Arc<Name>> = direct.filter_map(|it| Some((it.place, &submission(it)?.stream))).collect();
    let (mut streams, mut gpus, mut identities) = (Streams::default(), HashMap::new(), HashMap::new());
    let convert = |mut record: Record| {
        let (ours, Place { device, stream, .. }) = (submission(&record), record.place);
        let (stream_number, stream) = match ours.map(|it| &it.stream).or(named.get(&record.place).copied()) {
            Some(name) => streams.get(StreamKey::Ours(Arc::as_ptr(name)), || name.get()),
            None => streams.get(StreamKey::Foreign(record.place), || format!("stream {stream}")),
        };
        let launched = ours.and_then(|it| it.kernel.as_ref());
        if let Work::Kernel(run) = &mut record.work {
            (run.name, run.spill_bytes) = match launched {
                Some((name, resources, _)) => (name.clone(), resources.map(spill_bytes)),
                None => identities.entry((run.name.clone(), run.registers)).or_insert_with(|| identify(run)).clone(),
            };
        }
        let activity = Activity {
            work: record.work,
            device: device as usize,
            stream,
            start: Duration::from_nanos(record.start.saturating_sub(origin)),
            duration: Duration::from_nanos(record.end - record.start),
            in_graph: record.in_graph,
            stream_number,
            correlation: Some(record.correlation),
        };
        let gpu = *gpus.entry(device).or_insert_with(|| hooks::multiprocessor(device as usize).ok());
        (activity, launched.map_or(0, |&(.., stamp)| stamp), gpu)
    };
    records.into_iter().filter(Record::is_complete).map(convert).collect()
}

/// The name and the spills of a kernel that is known only by its symbol: one in a graph, or another library's.
fn identify(run: &KernelRun) -> (String, Option<usize>) {
    let mut known = hooks::with_symbol(&run.name);
    // The driver gives no kernel fewer than 16 registers.
    let fits = |kernel: &KnownKernel| kernel.resources.is_none_or(|it| it.registers.max(16) == run.registers.max(16));
    if known.iter().any(fits) {
        known.retain(fits);
    }
    let Some(first) = known.first() else { return (demangle(&run.name).unwrap_or(run.name.clone()), None) };
    let spills = |kernel: &KnownKernel| kernel.resources.map(spill_bytes);
    let name = if known.iter().all(|other| other.label == first.label) { &first.label } else { &first.name };
    (name.clone(), spills(first).filter(|&bytes| known.iter().all(|other| spills(other) == Some(bytes))))
}

/// Asks the C++ library, which any program with such kernels has loaded.
fn demangle(symbol: &str) -> Option<String> {
    type Demangle = unsafe extern "C" fn(*const c_char, *mut c_char, *mut usize, *mut c_int) -> *mut c_char;
    // SAFETY: the library's initialisers have no preconditions.
    static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new("libstdc++.so.6") }.ok());
    let symbol = CString::new(symbol).ok().filter(|_| symbol.starts_with("_Z"))?;
    // SAFETY: the signature is the C++ ABI's, and the result is null or a string from `malloc`.
    unsafe {
        let demangle = LIBRARY.as_ref()?.get::<Demangle>("__cxa_demangle").ok()?;
        let text = demangle(symbol.as_ptr(), std::ptr::null_mut(), std::ptr::null_mut(), &mut 0);
        let name = (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
        libc::free(text.cast());
        name
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_mangled_names_change() {
        let names = ["_Z5scaleIfEvPT_", "f", "_Z"].map(super::demangle);
        assert_eq!(names, [Some("void scale<float>(float*)".into()), None, None]);
    }
}
