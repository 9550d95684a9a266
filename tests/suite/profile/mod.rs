//! Profiles, regions, CUPTI and NVTX.

mod fake_tools;
mod gpu;
mod regions;
mod timeline;

use std::process::Command;

use mosaic::profile::{Profile, ProfileOptions, Profiler};
use mosaic::runtime::Device;
use serde_json::Value;

/// Quotes, markup, control characters, and what ends a script or a line of JavaScript.
const ODD_NAME: &str = "\"a\\b'</script><!--<img src=x>&amp;\n\0\x1b[31m\u{2028}名🙂";

fn profiled(device: &Device, options: ProfileOptions, work: impl FnOnce()) -> Profile {
    let profiler = Profiler::with_options(device, options).unwrap();
    work();
    profiler.finish().unwrap()
}

/// The complete events of a category in its Chrome trace.
fn events(profile: &Profile, category: &str) -> Vec<Value> {
    let trace: Value = profile.chrome_trace().parse().unwrap();
    let all = trace["traceEvents"].as_array().unwrap().iter();
    all.filter(|event| text(&event["ph"]) == "X" && text(&event["cat"]) == category).cloned().collect()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

const CHILD: &str = "MOSAIC_TEST_CHILD";

fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

/// The command that runs the current test again, under `tool` if that is not empty.
fn child(tool: &[&str]) -> Command {
    let mut words = tool.iter().map(Into::into).chain([std::env::current_exe().unwrap().into_os_string()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(["--exact", std::thread::current().name().unwrap(), "--nocapture", "--include-ignored"]);
    command.env(CHILD, "1");
    command
}

/// Whether the test passed there, and what it printed.
fn outcome(child: &mut Command) -> (bool, String) {
    let output = child.output().unwrap_or_else(|error| panic!("{child:?}: {error}"));
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    (output.status.success() && log.contains("1 passed"), log)
}

/// Runs `test` in a process of its own, since CUPTI and NVTX see all that a process does.
fn alone(test: impl FnOnce()) {
    if is_child() {
        return test();
    }
    let (passed, log) = outcome(&mut child(&[]));
    assert!(passed, "{log}");
    print!("{log}");
}
