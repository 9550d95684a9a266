//! The page in a real browser. `MOSAIC_CHROMIUM` names the program, if it is not `chromium`.

use std::process::Command;
use std::time::Duration;

use mosaic_runtime::Grid;

use crate::{Activity, HostRange, KernelRun, Profile, RangeKind, RegionSpan, Work};

fn launch(name: &str, stream: &str, [start, duration]: [u64; 2], regions: Vec<RegionSpan>) -> Activity {
    Activity {
        work: Work::Kernel(KernelRun { registers: 168, regions, ..KernelRun::new(name, Grid::new(132, 384)) }),
        device: 0,
        stream: stream.into(),
        start: Duration::from_nanos(start),
        duration: Duration::from_nanos(duration),
        in_graph: false,
        stream_number: 0,
        correlation: Some(7),
    }
}

fn span(name: &str, warp: usize, [start, duration, cycles]: [u64; 3]) -> RegionSpan {
    let [start, duration] = [start, duration].map(Duration::from_nanos);
    RegionSpan {
        name: name.into(),
        block: 0,
        warp,
        per_warpgroup: warp < 8,
        multiprocessor: 0,
        start,
        duration,
        cycles,
    }
}

/// One block of the example GEMM, as a GPU ran it.
fn gemm() -> Profile {
    let read = |line: &str| {
        let fields: Vec<&str> = line.splitn(5, ' ').collect();
        span(fields[4], fields[0].parse().unwrap(), [1, 2, 3].map(|at| fields[at].parse().unwrap()))
    };
    let spans: Vec<_> =
        include_str!("tests/gemm.txt").lines().filter(|line| !line.starts_with('#')).map(read).collect();
    let end = spans.iter().map(|span| span.start + span.duration).max().unwrap().as_nanos() as u64;
    Profile { activities: vec![launch("gemm", "compute", [0, end], spans)], ..Profile::default() }
}

/// Opens the page, and calls a function of `tests/checks.js` in it.
fn check(profile: &Profile, call: &str) {
    let folder = tempfile::tempdir().unwrap();
    let (path, checks) = (folder.path().join("page.html"), include_str!("tests/checks.js"));
    let catch = "<head><script>var errors = []; addEventListener('error', it => errors.push(it.message));</script>";
    let page = profile.html().replacen("<head>", catch, 1) + &format!("<script>{checks}\nrun(() => {call});</script>");
    std::fs::write(&path, page).unwrap();
    let program = std::env::var("MOSAIC_CHROMIUM").unwrap_or("chromium".into());
    // The sandbox does not start as root or in a container. No name resolves, so the browser reaches nothing.
    let output = Command::new(&program)
        .args([
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
        ])
        .args(["--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1400,900", "--log-level=3", "--dump-dom"])
        .arg(format!("--user-data-dir={}", folder.path().join("settings").display()))
        .arg(format!("file://{}", path.display()))
        .envs(["DBUS_SYSTEM_BUS_ADDRESS", "DBUS_SESSION_BUS_ADDRESS"].map(|bus| (bus, "disabled:")))
        .output()
        .unwrap_or_else(|error| panic!("cannot run {program}: {error}; `scripts/setup.sh --browser` installs it"));
    let dom = String::from_utf8_lossy(&output.stdout);
    let verdict = dom.split_once("data-verdict=\"").and_then(|(_, rest)| rest.split('"').next());
    assert_eq!(verdict, Some("passed"), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[ignore = "needs Chromium; `make test` runs it"]
fn the_gemms_page_shows_the_producer_beside_the_consumers() {
    check(&gemm(), "showsOverlap()");
}

#[test]
#[ignore = "needs Chromium; `make test` runs it"]
fn it_zooms_pans_explains_and_changes_theme() {
    check(&gemm(), "respondsToTheUser()");
}

#[test]
#[ignore = "needs Chromium; `make test` runs it"]
fn names_stay_plain_text() {
    const NAME: &str =
        "</script><script>errors.push(1)</script><!--<img src=x onerror=errors.push(2)>\"'&amp;\\\u{2028}{data}";
    let call = HostRange {
        kind: RangeKind::Driver,
        name: NAME.into(),
        thread: NAME.into(),
        start: Duration::ZERO,
        duration: Duration::from_nanos(50),
        thread_number: 1,
        correlation: Some(7),
    };
    let profile = Profile {
        device: NAME.into(),
        activities: vec![launch(NAME, NAME, [100, 100], vec![span(NAME, 0, [110, 50, 99])])],
        ranges: vec![call],
        warnings: vec![NAME.into()],
        ..Profile::default()
    };
    check(&profile, &format!("keepsPlain({})", super::for_script(&NAME)));
}

#[test]
#[ignore = "needs Chromium; `make test` runs it"]
fn a_frame_does_not_grow_with_the_events() {
    let spans = (0..200_000).map(|at| span(["wait", "work"][at % 2], at / 50_000, [at as u64 % 50_000 * 40, 30, 60]));
    let activities = vec![launch("long", "compute", [0, 2_000_000], spans.collect())];
    check(&Profile { activities, ..Profile::default() }, "drawsByThePixel()");
}

#[test]
#[ignore = "needs Chromium; `make test` runs it"]
fn an_empty_profile_opens() {
    check(&Profile::default(), "survivesEveryControl()");
}
