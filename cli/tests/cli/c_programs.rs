//! The C library, and the entries that `compile` makes for it, as C programs use them.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Ran, Scratch, assert_has};

fn bindings(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../bindings/c").join(name)
}

/// Cargo puts a dependency's shared library beside the test.
fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libmosaic_c.so")
}

fn tool(scratch: &Scratch, words: &str) -> Command {
    let mut command = Command::new(words.split(' ').next().unwrap());
    command.args(words.split_whitespace().skip(1)).current_dir(scratch.path("."));
    command
}

/// Builds a C program, runs it, and gives what it printed.
#[track_caller]
fn run_c(scratch: &Scratch, source: &str, more: &str) -> String {
    let mut cc =
        tool(scratch, &format!("cc -std=c99 -Wall -Wextra -pedantic -Werror -Wl,--fatal-warnings -I. {more} -o a.out"));
    Ran::from(cc.arg("-I").args([bindings("include"), bindings(source), library()])).bytes();
    // The path that cargo sets starts with a folder that may hold an older build.
    Ran::from(scratch.program(scratch.path("a.out")).env("LD_LIBRARY_PATH", library().parent().unwrap())).text()
}

#[test]
fn the_example_gets_the_right_answer() {
    assert_eq!(run_c(&Scratch::new(), "examples/scale.c", ""), "1024 of 1024 elements are right\n");
}

#[test]
fn mistakes_give_statuses() {
    assert_eq!(run_c(&Scratch::new(), "tests/refusals.c", ""), "passed\n");
}

#[test]
fn results_stay_on_the_device() {
    assert_eq!(run_c(&Scratch::new(), "tests/results.c", ""), "passed\n");
}

#[test]
fn operators_are_called_by_name() {
    assert_eq!(run_c(&Scratch::new(), "tests/operators.c", ""), "passed\n");
}

#[test]
fn the_library_exports_what_its_header_declares_and_nothing_else() {
    let header = std::fs::read_to_string(bindings("include/mosaic.h")).unwrap();
    let prototypes =
        header.lines().filter(|line| ["mosaic_status ", "void ", "const "].iter().any(|ty| line.starts_with(ty)));
    let mut declared: Vec<_> =
        prototypes.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next()).collect();
    declared.sort();
    let exported =
        Ran::from(Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(library()).env("LC_ALL", "C")).text();
    assert_eq!(exported.lines().collect::<Vec<_>>(), declared);
}

#[test]
fn c_calls_the_entries_of_an_object_and_of_a_shared_library() {
    let scratch = Scratch::new();
    std::fs::copy(bindings("tests/entries.mlir"), scratch.path("entries.mlir")).unwrap();
    for flags in ["header -o entries.h", "object -o entries.o", "shared -o entries.so"] {
        scratch.run(&format!("compile entries.mlir --simulator --arch 80,90a --emit {flags}")).bytes();
    }
    for linked in ["entries.o", "-Wl,--no-as-needed ./entries.so"] {
        assert_eq!(run_c(&scratch, "tests/entries.c", linked), "passed\n");
    }
    scratch.write("use.cpp", "#include \"entries.h\"\nint main() { return entries_insist(nullptr, true, 1); }\n");
    Ran::from(tool(&scratch, "c++ -Wall -Wextra -Werror -fsyntax-only use.cpp -I").arg(bindings("include"))).bytes();
}

#[test]
fn names_are_made_fit_for_c_or_refused() {
    let scratch = Scratch::new();
    scratch.write("2-d.mlir", "func.func @a.b(%x: f32) { return }");
    assert_has(
        &scratch.run("compile 2-d.mlir --emit header").text(),
        &[" _2_d_a_b(mosaic_stream *stream, float arg_0);"],
    );
    let clash = "func.func @a.b() { return }\nfunc.func @a_b() { return }";
    scratch.pipe("compile - --emit object", clash).fails(1, &["both be `program_a_b`"]);
    scratch.run("compile program.mlir --emit object --prefix=").fails(1, &["`main`"]);
    scratch.run("compile kernel.mlir --emit object").fails(1, &["no public host function"]);
    Ran::from(scratch.command("compile 2-d.mlir --emit shared").env("CC", "./absent"))
        .fails(1, &["./absent", "--emit object"]);
}
