//! Data that passes through an atomic flag.

use mosaic::Status;
use mosaic::prelude::*;

use super::{assert_clean, assert_finds, stream};
use crate::conformance::Probe;
use crate::support;

#[kernel(threads = 64)]
fn message(
    #[comptime] reader: usize,
    #[comptime] fences: [bool; 2],
    data: &mut Tensor<u32, 1>,
    flag: &mut Tensor<u32, 1>,
) {
    if thread::global_index() == 0 {
        data[0] = 7;
        if fences[0] {
            grid::fence();
        }
        flag.atomic_swap(0, 1);
    }
    if thread::global_index() == reader {
        while flag.atomic_or(0, 0) == 0 {}
        if fences[1] {
            grid::fence();
        }
        data[1] = data[0];
    }
}

fn send(stream: &Stream, reader: usize, fences: [bool; 2]) -> anyhow::Result<Vec<u32>> {
    let (mut data, mut flag) = (stream.zeros([2])?, stream.zeros([1])?);
    let kernel = Engine::new(stream.device()).load(message(reader, fences))?;
    kernel.launch(stream, Grid::new(2, 64), (&mut data, &mut flag))?;
    Ok(stream.download(&data)?)
}

#[test]
fn a_relaxed_flag_needs_a_fence_on_both_sides() {
    for reader in [32, 64] {
        assert_eq!(send(&support::stream(), reader, [true; 2]).unwrap(), [7, 7]);
        for fences in [[false; 2], [true, false], [false, true]] {
            let error = send(&stream(0), reader, fences).unwrap_err().to_string();
            assert!(error.contains("data race"), "{fences:?}: {error}");
        }
    }
}

/// Each of eight blocks writes its part and takes a ticket, and the last reads all parts.
fn last_block(before: &str, ordering: &str, after: &str) -> Probe {
    let body = format!(
        "%part = at %data[%b * 4 + 4]
         llvm.store %b, %part : i32, !llvm.ptr<1>
         {before}
         %ticket = llvm.atomicrmw add %data, %c1 {ordering} : !llvm.ptr<1>, i32
         %last = arith.cmpi eq, %ticket, %c7 : i32
         scf.if %last {{
           {after}
           %parts = at %data[4]
           %sum = llvm.load %parts {{alignment = 4}} : !llvm.ptr<1> -> vector<8xi32>
           %total = vector.reduction <add>, %sum : vector<8xi32> into i32
           out %total : i32
         }}"
    );
    Probe::new(1, body).blocks(8)
}

#[test]
fn the_last_block_sees_the_others_only_through_a_release_and_an_acquire_of_the_devices_scope() {
    let (device, block) = ("nvvm.memory.barrier #nvvm.mem_scope<gpu>", "nvvm.memory.barrier #nvvm.mem_scope<cta>");
    let (release, acquire) = ("llvm.fence release", "llvm.fence acquire");
    for (before, ordering, after) in
        [(device, "monotonic", device), (release, "monotonic", acquire), ("", "acq_rel", "")]
    {
        assert_clean(last_block(before, ordering, after));
    }
    for (before, ordering, after) in [
        ("", "monotonic", device),
        (device, "monotonic", ""),
        (block, "monotonic", device),
        (device, "monotonic", block),
        (acquire, "monotonic", acquire),
        (release, "monotonic", release),
    ] {
        assert_finds(last_block(before, ordering, after), Status::DATA_RACE, &["use atomics"]);
    }
    let narrow = last_block(device, "syncscope(\"block\") monotonic", device);
    assert_finds(narrow, Status::DATA_RACE, &["a scope that holds both threads"]);
}
