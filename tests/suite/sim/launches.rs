//! Races between launches and copies. Each test has a process of its own, since a wait for the whole device in any other
//! would order its streams.

use mosaic::Status;
use mosaic::compiler::Source;
use mosaic::runtime::{Arg, Buffer, Grid, Kernel, Result, Scalar, Stream};

use super::stream;
use crate::support::{self, ran_in_a_process_of_its_own};

/// Two streams, and four words.
struct Bench {
    first: Stream,
    second: Stream,
    words: Buffer<u32>,
}

const WRITE: &str = "st.global.u32 [words], 7;";
const READ: &str = "ld.global.u32 r, [words]; st.global.u32 [words+4], r;";
const WAIT: &str = "griddepcontrol.wait;";
const TRIGGER: &str = "griddepcontrol.launch_dependents;";

impl Bench {
    fn new() -> Self {
        let first = stream(0);
        Self { second: first.device().stream().unwrap(), words: first.upload(&[0; 4]).unwrap(), first }
    }

    fn kernel(&self, name: &str, body: &str) -> Kernel {
        let text = format!(
            ".version 8.0 .target sm_90 .address_size 64 .entry {name}(.param .u64 all) {{ .reg .b64 words; .reg .b32 r; \
             .reg .pred p; ld.param.u64 words, [all];\n{body}\n}}"
        );
        support::load(&self.first, &Source::new(format!("{name}.ptx"), text)).unwrap().kernel(name).unwrap()
    }

    fn launch(&self, stream: &Stream, grid: Grid, name: &str, body: &str) -> Result<()> {
        // SAFETY: it runs on the simulator.
        unsafe { self.kernel(name, body).launch(stream, grid, &[Arg::Scalar(Scalar::from(self.words.address()))]) }
    }

    fn run(&self, stream: &Stream, name: &str, body: &str) -> Result<()> {
        self.launch(stream, Grid::new(1, 1), name, body)
    }

    fn finish(&self) -> Result<Vec<u32>> {
        self.first.device().synchronize()?;
        self.first.download(&self.words)
    }
}

#[track_caller]
fn assert_race(outcome: Result<Vec<u32>>, parts: &[&str]) {
    let error = outcome.unwrap_err();
    assert!(
        error.status() == Status::DATA_RACE && parts.iter().all(|part| error.to_string().contains(part)),
        "{error}"
    );
}

type Order = fn(&Stream, &Stream) -> Result<()>;

const NOTHING: Order = |_, _| Ok(());
const EVENT: Order = |from, to| to.wait(&from.record()?);

#[test]
fn kernels_on_two_streams_need_an_event_or_the_host() {
    if ran_in_a_process_of_its_own() {
        return;
    }
    let run = |[earlier, later]: [&str; 2], order: Order| {
        let bench = Bench::new();
        bench.run(&bench.first, "earlier", earlier)?;
        // What follows on the same stream must not hide it.
        bench.run(&bench.first, "between", "ld.global.u32 r, [words+12];")?;
        order(&bench.first, &bench.second)?;
        bench.run(&bench.second, "later", later)?;
        bench.finish()
    };
    let parts =
        ["later.ptx:2:", "this read by kernel `later` after an earlier write by kernel `earlier`", "at earlier.ptx:2:"];
    assert_race(run([WRITE, READ], NOTHING), &parts);
    assert_race(run([READ, WRITE], NOTHING), &["after an earlier read", "record an event"]);
    let through_a_third: Order = |from, to| {
        let third = from.device().stream()?;
        EVENT(from, &third).and_then(|()| EVENT(&third, to))
    };
    let on_the_host: [Order; 3] =
        [|from, _| from.synchronize(), |from, _| from.record()?.synchronize(), |from, _| from.device().synchronize()];
    for order in on_the_host.into_iter().chain([EVENT, through_a_third]) {
        assert_eq!(run([WRITE, READ], order).unwrap(), [7, 7, 0, 0]);
    }
    assert_race(run([WRITE, READ], |from, to| EVENT(to, from)), &[]);
    assert_eq!(run([WRITE, "st.global.u8 [words+4], 1;"], NOTHING).unwrap(), [7, 1, 0, 0]);
}

#[test]
fn an_event_covers_only_what_was_submitted_before_it() {
    if ran_in_a_process_of_its_own() {
        return;
    }
    let bench = Bench::new();
    bench.run(&bench.first, "covered", WRITE).unwrap();
    EVENT(&bench.first, &bench.second).unwrap();
    bench.run(&bench.first, "left_out", WRITE).unwrap();
    bench.run(&bench.second, "later", READ).unwrap();
    assert_race(bench.finish(), &["`left_out`"]);
}

#[test]
fn copies_to_and_from_the_host_race_with_kernels_and_each_other() {
    if ran_in_a_process_of_its_own() {
        return;
    }
    let upload = |order: Order| {
        let mut bench = Bench::new();
        let mut pinned = bench.first.device().pinned::<u32>(4)?;
        pinned.as_mut_slice()?.fill(5);
        bench.first.write_async(&mut bench.words, &mut pinned)?;
        order(&bench.first, &bench.second)?;
        bench.run(&bench.second, "later", READ)?;
        bench.finish()
    };
    assert_race(upload(NOTHING), &["this read by kernel `later` after an earlier write by a copy"]);
    assert_eq!(upload(EVENT).unwrap(), [5; 4]);

    let download = |by_kernel: bool, order: Order| {
        let mut bench = Bench::new();
        let mut pinned = bench.first.device().pinned::<u32>(4)?;
        if by_kernel { bench.run(&bench.first, "earlier", WRITE) } else { bench.first.fill(&mut bench.words, 7) }?;
        order(&bench.first, &bench.second)?;
        bench.second.read_async(&mut pinned, &bench.words)?;
        Ok(pinned.as_slice()?[..1].to_vec())
    };
    assert_race(download(true, NOTHING), &["this read by a copy after an earlier write by kernel `earlier`"]);
    assert_race(download(false, NOTHING), &["this read by a copy after an earlier write by a fill"]);
    assert_eq!([true, false].map(|by_kernel| download(by_kernel, EVENT).unwrap()), [[7]; 2]);
}

#[test]
fn a_programmatic_launch_overlaps_the_kernel_before_until_it_waits() {
    if ran_in_a_process_of_its_own() {
        return;
    }
    let run = |bodies: &[&[&str]]| {
        let bench = Bench::new();
        for (index, body) in bodies.iter().enumerate() {
            bench.launch(&bench.first, Grid::new(1, 1).programmatic(), &format!("number{index}"), &body.concat())?;
        }
        bench.finish()
    };
    assert_race(
        run(&[&[WRITE, TRIGGER], &[READ, WAIT]]),
        &["which a programmatic launch overlaps", "`griddepcontrol.wait`"],
    );
    assert_race(run(&[&[WRITE], &[READ]]), &["this read by kernel `number1`"]);
    assert_eq!(run(&[&[WRITE, TRIGGER], &[WAIT, READ]]).unwrap(), [7, 7, 0, 0]);
    assert_race(run(&[&[TRIGGER, READ], &[WRITE, WAIT]]), &["after an earlier read"]);
    assert_eq!(run(&[&[READ], &[WRITE, WAIT]]).unwrap(), [7, 0, 0, 0]);
    // The third may overlap the first, unless the second waits before it lets it start.
    assert_race(run(&[&[TRIGGER, WRITE], &[TRIGGER, WAIT], &[READ, WAIT]]), &["`number0`"]);
    assert_eq!(run(&[&[TRIGGER, WRITE], &[WAIT, TRIGGER], &[READ, WAIT]]).unwrap(), [7, 7, 0, 0]);
}

#[test]
fn atomics_and_fences_between_kernels_need_the_scope_of_the_device() {
    if ran_in_a_process_of_its_own() {
        return;
    }
    let run = |earlier: &str, later: &str| {
        let bench = Bench::new();
        bench.run(&bench.first, "earlier", earlier)?;
        bench.run(&bench.second, "later", later)?;
        bench.finish()
    };
    let add = |scope: &str| format!("red.relaxed.{scope}.global.add.u32 [words], 1;");
    assert_eq!(run(&add("gpu"), &add("sys")).unwrap()[0], 2);
    assert_race(run(&add("cta"), &add("gpu")), &["give both atomics the scope of the device"]);

    let give = |scope: &str| format!("{WRITE} fence.acq_rel.{scope}; st.relaxed.gpu.u32 [words+8], 1;");
    let take = |scope: &str| {
        format!(
            "again: ld.relaxed.gpu.u32 r, [words+8]; setp.eq.u32 p, r, 0; @p bra again; fence.acq_rel.{scope}; {READ}"
        )
    };
    assert_eq!(run(&give("gpu"), &take("gpu")).unwrap(), [7, 7, 1, 0]);
    assert_race(run(&give("cta"), &take("gpu")), &["byte 0 of"]);
    assert_race(run(&give("gpu"), &take("cta")), &["byte 0 of"]);
}
