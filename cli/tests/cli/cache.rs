use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use crate::support::{PROGRAM, Ran, Scratch, assert_has};

fn entries(scratch: &Scratch) -> Vec<PathBuf> {
    let files = fs::read_dir(scratch.path("cache")).unwrap().map(|file| file.unwrap().path());
    files.filter(|file| !file.ends_with("mosaic.tally")).collect()
}

/// Runs the program, checks its answer, and gives whether the cache had it.
#[track_caller]
fn hits(scratch: &Scratch, flags: &str) -> bool {
    let ran = scratch.run(&format!("run program.mlir -v {flags}"));
    assert_eq!((ran.0.status.code(), ran.0.stdout.as_slice()), (Some(0), &b"42\n"[..]), "{}", ran.stderr());
    assert_ne!(ran.stderr().contains("cache hit"), ran.stderr().contains("cache miss"));
    ran.stderr().contains("cache hit")
}

#[test]
fn a_run_hits_until_the_source_or_a_flag_changes() {
    let scratch = Scratch::new();
    assert_eq!([hits(&scratch, ""), hits(&scratch, "")], [false, true]);
    for flags in ["-O1", "--fast-math", "--line-info", "--arch sm_80"] {
        assert!(!hits(&scratch, flags), "{flags}");
    }
    scratch.write("program.mlir", PROGRAM.replace("42", "43"));
    assert_eq!(scratch.run("run program.mlir").text(), "43\n");

    scratch.write("cache/notes.txt", "mine");
    assert_has(&scratch.run("cache").text(), &["entries: 6\n", &scratch.path("cache").display().to_string()]);
    assert_has(&scratch.run("cache clear").text(), &["entries: 0\nbytes: 0\n"]);
    assert_eq!(scratch.read("cache/notes.txt"), b"mine");
}

#[test]
fn a_damaged_or_unusable_cache_costs_a_recompile() {
    let scratch = Scratch::new();
    scratch.write("cache", "a file where the folder should be");
    assert_eq!([hits(&scratch, ""), hits(&scratch, "")], [false, false]);
    fs::remove_file(scratch.path("cache")).unwrap();
    assert!(!hits(&scratch, ""));
    let entry = entries(&scratch).remove(0);
    fs::write(&entry, &fs::read(&entry).unwrap()[..200]).unwrap();
    assert_eq!([hits(&scratch, ""), hits(&scratch, "")], [false, true]);
}

#[test]
fn racing_processes_leave_one_good_entry() {
    let scratch = Scratch::new();
    let start = || scratch.command("run program.mlir").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    for racer in [start(), start(), start()] {
        assert_eq!(Ran(racer.wait_with_output().unwrap()).text(), "42\n");
    }
    assert_eq!(entries(&scratch).len(), 1);
    assert!(hits(&scratch, ""));
}

#[test]
fn a_hit_repeats_the_warnings() {
    let scratch = Scratch::new();
    let spills = r#"func.func @main() { return }
      gpu.module @m { gpu.func @k(%data: memref<?x?xf32>) kernel attributes {known_block_size = array<i32: 1024, 1, 1>} {
        %at = arith.constant 0 : index
        %fill = arith.constant 0.0 : f32
        %wide = "mosaic.load"(%data, %fill, %at, %at) : (memref<?x?xf32>, f32, index, index) -> tensor<128x1024xf32>
        gpu.barrier
        "mosaic.store"(%wide, %data, %at, %at) : (tensor<128x1024xf32>, memref<?x?xf32>, index, index) -> ()
        gpu.return } }"#;
    scratch.write("wide.mlir", spills);
    for answer in ["cache miss", "cache hit"] {
        let said = scratch.run("run wide.mlir -v").stderr();
        assert!(said.contains(answer) && said.matches("warning:").count() == 1, "{said}");
    }
}
