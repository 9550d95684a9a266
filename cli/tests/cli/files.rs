//! Inputs as people save them, and outputs that are whole or absent.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::process::Command;

use crate::support::{KERNEL, Ran, Scratch};

#[test]
fn every_encoding_gives_the_same_ptx() {
    let scratch = Scratch::new();
    let (expected, text) = (scratch.run("compile kernel.mlir").text(), format!("// déjà vu\n{KERNEL}"));
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let to_bytecode = concat!(env!("MLIR_SYS_220_PREFIX"), "/bin/mlir-opt");
    let bytecode = Command::new(to_bytecode).arg("--emit-bytecode").arg(scratch.path("kernel.mlir")).output();
    for (form, bytes) in [
        ("a mark and CRLF", marked.clone().into_bytes()),
        ("CR", text.replace('\n', "\r").into_bytes()),
        ("tabs and no last newline", text.replace("  ", "\t").trim_end().into()),
        ("a comment in Latin-1", text.chars().map(|c| c as u8).collect()),
        ("UTF-16 LE", utf16(&marked, u16::to_le_bytes)),
        ("UTF-16 BE", utf16(&marked, u16::to_be_bytes)),
        ("a comment in Shift JIS", [b"// \x95\x5c\x8e\xa6 \"\x83\n", KERNEL.as_bytes()].concat()),
        ("bytecode", bytecode.unwrap().stdout),
    ] {
        scratch.write("mon noyau é.MLIR", bytes);
        assert_eq!(Ran::from(scratch.command("compile").arg("mon noyau é.MLIR")).text(), expected, "{form}");
    }
}

#[test]
fn what_is_not_a_program_is_named() {
    let scratch = Scratch::new();
    let llvm = scratch.run("compile kernel.mlir --emit llvm");
    for (contents, cause) in [
        (b"".to_vec(), "is empty"),
        (b"\xef\xbb\xbf\r\n".to_vec(), "is empty"),
        (b"// to do\n".to_vec(), "but for comments"),
        (llvm.bytes(), "is LLVM IR"),
        (scratch.run("compile kernel.mlir --emit cubin").bytes(), "is a cubin"),
        (b"\x89PNG\r\n\0\0\0".to_vec(), "is a binary file"),
        (KERNEL.encode_utf16().flat_map(u16::to_le_bytes).collect(), "save text as UTF-8"),
        (
            "\u{feff}".chars().chain(KERNEL.chars()).flat_map(|c| u32::from(c).to_le_bytes()).collect(),
            "save text as UTF-8",
        ),
        (b"// \xe9\r\nfunc.func private @\"\\\"//\xe9\"()".to_vec(), ":2:25"),
        (b"func.func private @caf\xe9()".to_vec(), "cannot be decoded"),
        (b"\x93NUMPY\x01\0".to_vec(), "is a NumPy array"),
        (b"ML\xefR\x0d".to_vec(), "error"),
        (KERNEL.replace("  ", "\u{a0}").into_bytes(), "U+00A0"),
        (b"func @main() {\n  return\n}".to_vec(), "older MLIR; in MLIR 22, `func` is `func.func`"),
        (b"func.func @f() {\n  %c = constant 0 : index\n  return\n}".to_vec(), "`arith.constant`"),
        (b"llvm.func @f(!llvm.ptr<f32>)".to_vec(), "no element type"),
    ] {
        scratch.pipe("compile -", contents).fails(1, &[cause]);
    }
    scratch.run("compile .").fails(1, &["is a folder"]);
    scratch.run("compile absent.mlir").fails(1, &["absent.mlir", "No such file"]);
}

#[test]
fn a_failure_leaves_the_old_output_and_success_keeps_its_mode_and_links() {
    let scratch = Scratch::new();
    scratch.write("out.ptx", "old");
    fs::set_permissions(scratch.path("out.ptx"), Permissions::from_mode(0o640)).unwrap();
    symlink("out.ptx", scratch.path("link")).unwrap();
    scratch.pipe("compile - -o link", "broken").fails(1, &["<stdin>:1:1"]);
    assert_eq!(scratch.read("out.ptx"), b"old");

    assert_eq!(scratch.run("compile kernel.mlir -o link").text(), "");
    assert_eq!(scratch.read("out.ptx"), scratch.run("compile kernel.mlir -o -").bytes());
    assert!(scratch.path("link").is_symlink());
    assert_eq!(fs::metadata(scratch.path("out.ptx")).unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(fs::read_dir(scratch.path(".")).unwrap().count(), 4, "no temporary file is left");
    scratch.run("compile kernel.mlir -o absent/out.ptx").fails(1, &["no folder absent"]);
    scratch.run("compile kernel.mlir -o .").fails(1, &["is a folder"]);
}

#[test]
fn a_write_that_fails_half_way_leaves_the_old_output() {
    let scratch = Scratch::new();
    scratch.write("out.cubin", "old");
    let script = "ulimit -f 1; exec \"$0\" compile kernel.mlir --emit cubin -o out.cubin";
    let mut command = Command::new("sh");
    command.args(["-c", script, env!("CARGO_BIN_EXE_mosaic-cli")]).current_dir(scratch.path("."));
    Ran::from(&mut command).fails(1, &["cannot write out.cubin", "too large"]);
    assert_eq!(scratch.read("out.cubin"), b"old");
    assert_eq!(fs::read_dir(scratch.path(".")).unwrap().count(), 3, "no temporary file is left");
}

#[test]
fn pipes_and_descriptors_are_written_in_place() {
    let scratch = Scratch::new();
    let (expected, fifo) = (scratch.run("compile kernel.mlir").bytes(), scratch.path("fifo"));
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    let reader = std::thread::spawn(move || fs::read(fifo).unwrap());
    scratch.run("compile kernel.mlir -o fifo").text();
    assert!(fs::metadata(scratch.path("fifo")).unwrap().file_type().is_fifo());
    assert_eq!(reader.join().unwrap(), expected);

    scratch.write("log", "before\n");
    symlink("/proc/self/fd/1", scratch.path("stdout")).unwrap();
    let log = File::options().append(true).open(scratch.path("log")).unwrap();
    Ran::from(scratch.command("compile kernel.mlir -o stdout").stdout(log)).text();
    assert_eq!(scratch.read("log"), [b"before\n", &expected[..]].concat());
}

fn closed() -> std::io::PipeWriter {
    std::io::pipe().unwrap().1
}

#[test]
fn a_full_disk_is_an_error_and_a_closed_pipe_is_a_quiet_exit() {
    let scratch = Scratch::new();
    for args in ["compile kernel.mlir", "opt kernel.mlir", "completions bash", "doctor"] {
        let full = File::options().write(true).open("/dev/full").unwrap();
        Ran::from(scratch.command(args).stdout(full)).fails(1, &["No space left"]);
        Ran::from(scratch.command(args).stdout(closed())).text();
    }
    assert_eq!(scratch.command("compile absent.mlir").stderr(closed()).status().unwrap().code(), Some(1));
}

const PUTS: &str = r#"llvm.func @puts(!llvm.ptr) -> i32
llvm.mlir.global internal constant @text("hi\00")
func.func @main(%n: index) {
  %c0 = arith.constant 0 : index  %c1 = arith.constant 1 : index  %text = llvm.mlir.addressof @text : !llvm.ptr
  scf.for %i = %c0 to %n step %c1 { %said = llvm.call @puts(%text) : (!llvm.ptr) -> i32 }
  return
}"#;

#[test]
fn what_c_functions_print_is_checked_too() {
    let scratch = Scratch::new();
    scratch.write("puts.mlir", PUTS);
    assert_eq!(scratch.run("run puts.mlir --arg 2").text(), "hi\nhi\n");
    // With 1,366 lines, C's buffer overflows in the last call, and is empty at the end.
    for lines in [1, 1366] {
        let full = File::options().write(true).open("/dev/full").unwrap();
        Ran::from(scratch.command(&format!("run puts.mlir --arg {lines}")).stdout(full)).fails(1, &["No space left"]);
    }
    Ran::from(scratch.command("run puts.mlir --arg 1000000000000").stdout(closed())).text();
}

fn scratch_that_keeps_an_array() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("keep.mlir", "func.func @main(%m: memref<?xf32>) { return }");
    scratch
}

#[test]
fn an_array_is_saved_under_any_name_and_a_reader_that_leaves_is_named() {
    let scratch = scratch_that_keeps_an_array();
    Ran::from(scratch.command("run keep.mlir --arg zeros:4 --save").arg(OsStr::from_bytes(b"0=caf\xe9.npy"))).text();
    assert!(scratch.path(".").join(OsStr::from_bytes(b"caf\xe9.npy")).is_file());

    let fifo = scratch.path("fifo");
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    std::thread::spawn(move || drop(File::open(fifo)));
    scratch.run("run keep.mlir --arg zeros:1000000 --save 0=fifo").fails(1, &["cannot write fifo"]);
}

#[test]
fn running_out_of_memory_for_an_array_is_an_error() {
    let scratch = scratch_that_keeps_an_array();
    scratch.run("compile keep.mlir --emit artifact --simulator -o keep.mosaic").text();
    // The run holds two copies of 256 MiB at most, and the save three.
    let run = |save: &str| {
        let script = format!("ulimit -d 700000; exec \"$0\" run keep.mosaic --device sim --arg zeros:67108864 {save}");
        Ran::from(scratch.program("sh").args(["-c", &script, env!("CARGO_BIN_EXE_mosaic-cli")]))
    };
    run("").text();
    run("--save 0=/dev/null").fails(1, &["the host has no room"]);
}
