//! `run`, on the device that `MOSAIC_DEVICE` chooses.

use std::fs::File;

use crate::support::{Ran, Scratch, case};

/// A `.npy` file of this header version, laid out as NumPy does.
pub fn npy(version: u8, descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': {shape}, }}");
    let length_bytes = if version == 1 { 2 } else { 4 };
    let len = 128 - 8 - length_bytes;
    let header = format!("{header:width$}\n", width = len - 1);
    [b"\x93NUMPY", &[version, 0][..], &len.to_le_bytes()[..length_bytes], header.as_bytes(), data].concat()
}

pub fn floats(values: &[f32]) -> Vec<u8> {
    let data: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    npy(1, "<f4", "False", &format!("({},)", values.len()), &data)
}

fn matrix() -> Vec<u8> {
    npy(1, "<i4", "False", "(2, 3)", [1i32, 2, 3, 4, 5, 6].map(i32::to_le_bytes).as_flattened())
}

#[test]
fn main_prints_to_standard_output() {
    let scratch = Scratch::new();
    let printed = scratch.pipe("run -", std::fs::read(case("run/saxpy.mlir")).unwrap()).bytes();
    assert_eq!(printed, std::fs::read(case("run/saxpy.out")).unwrap());
    Ran::from(scratch.command("run").arg(case("fail/oversized_block.mlir"))).fails(1, &["1024", "INVALID_VALUE"]);
}

#[test]
fn scalars_go_in_and_results_are_printed() {
    let scratch = Scratch::new();
    let run =
        |args: &str| scratch.run(&format!("run program.mlir --entry scalars --arg {}", args.replace(' ', " --arg ")));
    assert_eq!(run("true -128 0x10 -1.5 1e-3").text(), "true\n-128\n16\n-1.5\n0.001\n");
    scratch.write("n.npy", npy(1, "<i8", "False", "()", &7i64.to_le_bytes()));
    assert_eq!(run("0 255 n.npy -inf 2").text(), "false\n-1\n7\n-inf\n2\n");
    run("1 256 0 0 0").fails(1, &["argument 1", "256 does not fit in i8"]);
    run("1 2.5 0 0 0").fails(1, &["whole number"]);
    run("1 1 0 70000 0").fails(1, &["does not fit in f16"]);
    run("1 1 0 0 1,5").fails(1, &["argument 4", "1,5"]);
    run("1").fails(1, &["scalars(bool, i8, i64, f16, f64)", "takes 5", "got 1"]);
}

#[test]
fn a_kernel_and_a_host_function_save_their_arguments() {
    let scratch = Scratch::new();
    scratch.write("x.npy", floats(&[1.0, 2.0, 3.0, 4.0]));
    let args = "--arg -2.5 --arg x.npy --arg zeros:4";
    let launch = format!("run program.mlir --kernel scale::apply --grid 2,1,1 --block 2 {args}");
    assert_eq!(scratch.run(&format!("{launch} --cluster 2 --shared 64 --save 2=kernel.npy")).text(), "");
    assert_eq!(scratch.run(&format!("run program.mlir --entry scaled {args} --save 2=host.npy")).text(), "4\n");
    assert_eq!(scratch.read("kernel.npy"), floats(&[-2.5, -5.0, -7.5, -10.0]));
    assert_eq!(scratch.read("host.npy"), scratch.read("kernel.npy"));

    scratch.run(&format!("{launch} --save 0=a.npy")).fails(1, &["argument 0", "a number"]);
    scratch.run(&format!("{launch} --save 3=a.npy")).fails(1, &["there are 3"]);
    scratch.run(&format!("{launch} --save result=a.npy")).fails(1, &["result 0"]);
    scratch.run(&format!("{launch} --shared 1000000 --save 2=a.npy")).fails(1, &["shared memory"]);
    assert!(!scratch.path("a.npy").exists());
    for name in ["x.pt", "x.npz", "x.safetensors", "x.npy.gz"] {
        scratch.run(&format!("{launch} --save 2={name}")).fails(2, &["must end in .npy"]);
        assert!(!scratch.path(name).exists());
    }
}

#[test]
fn every_form_of_npy_gives_the_same_array() {
    let scratch = Scratch::new();
    let (rows, columns) = ([1, 2, 3, 4, 5, 6], [1, 4, 2, 5, 3, 6]);
    for file in [
        matrix(),
        npy(2, "<i4", "True", "(2, 3)", columns.map(i32::to_le_bytes).as_flattened()),
        npy(3, ">i4", "False", "(2, 3)", rows.map(i32::to_be_bytes).as_flattened()),
        npy(1, ">i4", "True", "(2,3,)", columns.map(i32::to_be_bytes).as_flattened()),
    ] {
        scratch.write("x.NPY", file);
        for entry in ["matrix", "by_columns"] {
            let command = format!("run program.mlir --entry {entry} --arg x.NPY");
            assert_eq!(scratch.run(&command).text(), "[[1, 2, 3], [4, 5, 6]]\n");
            assert_eq!(scratch.run(&format!("{command} --save 0=a.npy --save result0=-")).bytes(), matrix());
            assert_eq!(scratch.read("a.npy"), matrix());
        }
    }
    scratch.write("x.npy", floats(&[1.5, 257.0]));
    scratch.run("run program.mlir --entry brain --arg x.npy --save result=y.npy").text();
    assert_eq!(scratch.read("y.npy"), floats(&[1.5, 256.0]));
    scratch.write("x.npy", npy(1, "<V2", "False", "(1,)", &[0xc0, 0x3f]));
    assert_eq!(scratch.run("run program.mlir --entry brain --arg x.npy").text(), "[1.5]\n");
    assert_eq!(scratch.run("run program.mlir --entry brain --arg zeros:0").text(), "[]\n");
}

#[test]
fn an_array_that_does_not_fit_is_named() {
    let scratch = Scratch::new();
    for (file, cause) in [
        (Vec::new(), "empty"),
        (b"1,2,3\n".to_vec(), "not a .npy file"),
        (b"PK\x03\x04".to_vec(), ".npz"),
        (matrix()[..40].to_vec(), "header"),
        (matrix()[..140].to_vec(), "truncated"),
        (npy(1, "<i4", "False", "(4294967296, 4294967296, 2)", &[]), "x.npy"),
        (npy(1, "<c8", "False", "(2, 3)", &[0; 48]), "<c8"),
        (npy(1, "<i8", "False", "(2, 3)", &[0; 48]), "holds int64\n  help: save it with `.astype(\"int32\")`"),
        (npy(1, "<i4", "False", "(3, 2)", &[0; 24]), "expected i32[2, 3], and x.npy has the shape [3, 2]"),
    ] {
        scratch.write("x.npy", file);
        scratch.run("run program.mlir --entry matrix --arg x.npy").fails(1, &["argument 0", cause]);
    }
    scratch.run("run program.mlir --entry matrix --arg 3").fails(1, &["expected a .npy file"]);
    scratch.run("run program.mlir --entry brain --arg zeros").fails(1, &["zeros:64x8"]);
}

#[test]
fn a_type_of_ml_dtypes_passes_for_no_other() {
    let scratch = Scratch::new();
    let run = |ty: &str, descr: &str| {
        scratch.write("x.npy", npy(1, descr, "False", "(1,)", &[0x3c, 0x40]));
        scratch.pipe("run - --arg x.npy", format!("func.func @main(%x: memref<1x{ty}>) {{ return }}"))
    };
    run("f8E5M2", "<f1").text();
    run("f8E4M3FN", "<V1").text();
    run("f8E4M3FN", "<f1").fails(1, &["holds float8_e5m2"]);
    run("i16", "<V2").fails(1, &["holds bfloat16"]);
}

#[test]
fn a_saved_array_spoils_nothing_and_nothing_spoils_it() {
    let scratch = Scratch::new();
    scratch.write("x.npy", matrix());
    let run = |saves: &str| scratch.run(&format!("run program.mlir --entry matrix --arg x.npy {saves}"));
    run("--save 0=./program.mlir").fails(2, &["would be overwritten"]);
    run("--save 0=y.npy --save result=./y.npy").fails(2, &["two outputs"]);
    run("--save 0=x.npy --save result=/dev/null").text();
    let piped = run("--save 0=-");
    assert_eq!((piped.stderr().as_str(), piped.0.stdout), ("[[1, 2, 3], [4, 5, 6]]\n", matrix()));
}

#[test]
fn a_name_that_is_missing_lists_the_others() {
    let scratch = Scratch::new();
    scratch.run("run kernel.mlir").fails(1, &["`main`", "--kernel k"]);
    scratch.run("run program.mlir --entry absent").fails(1, &["main, scaled", "`--entry`", "if it is public"]);
    scratch.run("run program.mlir --kernel apply --grid 1 --block 1").fails(1, &["scale::apply, idle::apply"]);
    scratch.run("run program.mlir --device cuda:99").fails(1, &["error: "]);
}

#[test]
fn printing_to_a_full_disk_is_an_error_and_to_a_closed_pipe_is_quiet() {
    let scratch = Scratch::new();
    let full = File::options().write(true).open("/dev/full").unwrap();
    Ran::from(scratch.command("run program.mlir").stdout(full)).fails(1, &["No space left"]);
    Ran::from(scratch.command("run program.mlir").stdout(std::io::pipe().unwrap().1)).text();
    scratch.write("printf.mlir", r#"gpu.module @m { gpu.func @k() kernel { gpu.printf "line\n"  gpu.return } }"#);
    let mut printf = scratch.command("run printf.mlir --kernel k --grid 1 --block 1");
    Ran::from(printf.stdout(std::io::pipe().unwrap().1)).text();
}

#[test]
fn damaged_arguments_are_read_or_refused_and_never_panic() {
    let scratch = Scratch::new();
    scratch.run("compile program.mlir --arch 90a --simulator --emit artifact -o program.mosaic").bytes();
    let files = [matrix(), npy(2, ">i4", "True", "(2, 3)", &[0; 24]), npy(3, "<i4", "True", "(4294967296, 0)", &[])];
    for (seed, mut random) in crate::random::rounds(60) {
        // The rest of a header is padding.
        let (header, rest) = random.pick(&files).split_at(80);
        scratch.write("m.npy", [&random.damage(header), rest].concat());
        let mut text = |choices: &[&str]| {
            let chosen = random.pick(choices).as_bytes();
            format!("--arg={}", String::from_utf8_lossy(&random.damage(chosen)).replace('\0', ""))
        };
        let (entry, args) = match seed % 4 {
            0 => (
                "scalars",
                [&["true"][..], &["-0x7f"], &["9223372036854775807"], &["1e4"], &["nan"]].map(&mut text).to_vec(),
            ),
            1 => ("by_columns", vec![text(&["zeros:3x2", "zeros:9223372036854775807x0"])]),
            _ => ("by_columns", vec!["--arg=m.npy".into()]),
        };
        let mut command = scratch.command(&format!("run program.mosaic --device sim --entry {entry}"));
        let ran = Ran::from(command.args(args).args((entry != "scalars").then_some("--save=result0=out.npy")));
        assert!(matches!(ran.0.status.code(), Some(0 | 1)), "with the seed {seed}: {}", ran.stderr());
    }
}
