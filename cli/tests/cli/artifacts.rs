use crate::support::{Scratch, assert_has};

#[test]
fn an_artifact_for_several_architectures_is_inspected_and_run() {
    let scratch = Scratch::new();
    scratch
        .run("compile program.mlir --emit artifact --arch 80,sm_90a --arch 100a --arch 80 --simulator -o out")
        .bytes();
    let text = scratch.run("inspect out").text();
    let architectures: Vec<_> = text.lines().filter_map(|line| line.split_once(" (PTX")).map(|line| line.0).collect();
    assert_eq!(architectures, ["sm_80", "sm_90a", "sm_100a"]);
    assert_has(&text, &["kernel apply(f32, f32[?], f32[?])", "registers", "entry scaled(f32, f32[?], f32[?]) -> i64"]);
    assert_eq!(scratch.run("run out").text(), "42\n");
    let launch = "run - --entry scaled --arg 2 --arg zeros:3 --arg zeros:3";
    assert_eq!(scratch.pipe(launch, scratch.read("out")).text(), "3\n");
    assert!(!scratch.path("cache").exists());
}

#[test]
fn what_an_artifact_cannot_do_is_refused_by_name() {
    let scratch = Scratch::new();
    let bytes = scratch.run("compile program.mlir --emit artifact").bytes();
    scratch.write("whole", &bytes);
    scratch.write("cut", &bytes[..bytes.len() - 1]);
    scratch.run("run whole --device sim").fails(1, &["--simulator"]);
    scratch.run("run whole --fast-math").fails(1, &["compiled already"]);
    scratch.run("compile whole").fails(1, &["whole is a compiled artifact"]);
    scratch.run("run cut").fails(1, &["cut", "damaged"]);
    scratch.run("inspect program.mlir").fails(1, &["not a Mosaic artifact"]);
    scratch.run("compile program.mlir --arch 80,90").fails(2, &["--emit artifact"]);
    scratch.run("compile kernel.mlir --emit artifact --arch 100a --simulator -o later").bytes();
    assert_eq!(scratch.run("run later --device sim --kernel k --grid 1 --block 1").text(), "");
    scratch.run("compile program.mlir -O4").fails(2, &["0..=3"]);
}

#[test]
fn line_info_reaches_the_ptx() {
    let scratch = Scratch::new();
    let has_lines = |flag: &str| scratch.run(&format!("compile program.mlir {flag}")).text().contains(".loc\t");
    assert_eq!(["", "--line-info"].map(has_lines), [false, true]);
}
