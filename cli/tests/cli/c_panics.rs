//! No input is known to make the C library panic, so these tests compile its boundary, and panic inside that.

use std::ffi::CStr;
use std::mem::MaybeUninit;

#[allow(dead_code)]
#[path = "../../../bindings/c/src/boundary.rs"]
mod boundary;

struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        panic!("in a drop");
    }
}

/// A panic that left this function would abort the process.
extern "C" fn exported(way: i32) -> i32 {
    match way {
        0 => boundary::guard(|| panic!("with {way} in it")),
        1 => boundary::create::<u8>(Some(&mut MaybeUninit::uninit()), || std::panic::panic_any(Bomb)),
        _ => {
            boundary::destroy(Some(Box::new(Bomb)));
            0
        }
    }
}

#[test]
fn a_panic_is_a_status_with_its_message() {
    for (way, status, text) in [(0, 10006, "with 0 in it"), (1, 10006, "no message"), (2, 0, "in a drop")] {
        assert_eq!(exported(way), status);
        // SAFETY: the text lasts until this thread's next failure.
        let said = unsafe { CStr::from_ptr(boundary::mosaic_last_error()) }.to_str().unwrap();
        assert!(said.starts_with(&format!("Mosaic panicked: {text}")), "{said}");
    }
}

#[test]
fn every_exported_function_runs_inside_the_boundary() {
    const CANNOT_PANIC: [&str; 4] = ["mosaic_free", "mosaic_last_error", "mosaic_memory_address", "mosaic_version"];
    let mut seen = 0;
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../bindings/c/src")).unwrap() {
        for function in std::fs::read_to_string(file.unwrap().path()).unwrap().split("#[unsafe(no_mangle)]").skip(1) {
            let (signature, body) = function.split_once(" {\n").unwrap();
            let first = body.lines().map(str::trim).find(|line| !line.starts_with("//")).unwrap();
            let is_guarded = ["guard(", "create(", "destroy("].iter().any(|call| first.starts_with(call));
            assert!(
                is_guarded || CANNOT_PANIC.iter().any(|name| signature.contains(&format!("{name}("))),
                "{signature}"
            );
            seen += 1;
        }
    }
    assert!(seen > 20);
}
