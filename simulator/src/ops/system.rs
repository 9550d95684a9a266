//! Addresses, clocks, failures, and the compiler's own requests.

use mosaic_abi::artifact::Site;
use mosaic_abi::sim::{LOCAL_WINDOW, SHARED_WINDOW, WINDOWED};
use mosaic_abi::{Error, Result, fault};
use mosaic_abi::{Status, rt};
use mosaic_dialect::Opcode;

use super::printf::read_text;
use super::{Op, Run, immediate, nothing, pure, waiting};
use crate::cluster::{Call, Cluster, Step};
use crate::fiber::HOOK_BYTES;
use crate::memory::{self, GARBAGE};
use crate::place::{Access, Local, RANK_SHIFT};
use crate::report::misuse;

/// The most local memory that a thread can have.
const LOCAL_BYTES: usize = 512 << 10;

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    match op.name() {
        // Time passes only by being read, so that a loop that waits for it ends, and runs stay the same.
        name if name.contains("sreg.clock") || name.contains("sreg.globaltimer") => immediate(|cluster, call| {
            cluster.ticks += 1000;
            call.set(0, cluster.ticks);
            Ok(())
        }),
        "sim.local" => {
            let (size, align) = (op.int("bytes")?, op.int("align")?.max(1));
            let is_windowed = op.flag(WINDOWED);
            immediate(move |cluster, call| {
                local(cluster, call, (call.get(0) as usize).saturating_mul(size), align, is_windowed)
            })
        }
        "sim.enter" => immediate(|cluster, call| {
            let limit = cluster.threads[call.thread].fiber.map_or(0, |fiber| fiber.stack_limit);
            match call.words as usize > limit + HOOK_BYTES + 2 * cluster.launch.module.code.frame_bytes {
                true => Ok(()),
                false => Err(Error::new(Status::HARDWARE_STACK_ERROR, "stack overflow: calls are nested too deeply")),
            }
        }),
        "nvvm.mapa" | "llvm.nvvm.mapa" | "llvm.nvvm.mapa.shared.cluster" => {
            pure(|call| call.get(0) & !(0xff << RANK_SHIFT) | u64::from(call.u32(1).min(0xff)) << RANK_SHIFT)
        }
        "llvm.nvvm.getctarank" | "llvm.nvvm.getctarank.shared.cluster" => pure(|call| call.u32(0) >> RANK_SHIFT),
        "llvm.nvvm.isspacep.shared.cluster" => pure(|call| call.get(0) >> 32 == SHARED_WINDOW >> 32),
        name @ ("nvvm.griddepcontrol"
        | "llvm.nvvm.griddepcontrol.wait"
        | "llvm.nvvm.griddepcontrol.launch.dependents") => {
            let waits = name.ends_with("wait") || op.case("kind") == "wait";
            immediate(move |cluster, call| {
                if waits {
                    cluster.wait_for_previous(call.thread)
                } else {
                    cluster.trigger_next(call.thread)
                }
                Ok(())
            })
        }
        "sim.misuse" => {
            let error = misuse(op.0.attr("message")?);
            immediate(move |_, _| Err(error.clone()))
        }
        "sim.clear" => {
            let access = Access::write(op.space(0), 8);
            immediate(move |cluster, call| {
                let place =
                    cluster.touch(cluster.actor(call.thread, call.site), access, call.get(0), call.u32(1) as usize)?;
                (0..place.bytes).for_each(|at| place.store(at, 1, 0));
                Ok(())
            })
        }
        "nvvm.prefetch" | "nvvm.pmevent" | "nvvm.cp.async.bulk.prefetch" | "nvvm.cp.async.bulk.tensor.prefetch" => {
            nothing()
        }
        "nvvm.nanosleep" | "llvm.nvvm.nanosleep" => waiting(|_, _| Ok(Step::Rest)),
        "nvvm.exit" | "llvm.nvvm.exit" => waiting(|_, _| Ok(Step::Exit)),
        "llvm.intr.trap" | "llvm.intr.debugtrap" | "llvm.intr.ubsantrap" | "nvvm.breakpoint" => {
            immediate(|_, _| Err(Error::new(Status::LAUNCH_FAILED, "the kernel executed a trap")))
        }
        "llvm.unreachable" => immediate(|_, _| Err(misuse("the kernel reached code that is marked unreachable"))),
        name if name == Opcode::Assert.name() => {
            let mut check = Site::default();
            check.message = op.0.attr("message")?.to_owned();
            let types = op.0.attrs.iter().filter(|attr| attr.name == "type");
            check.values = types.map(|attr| rt::dtype_from_code(attr.value.parse().ok()?)).collect::<Option<_>>()?;
            immediate(move |_, call| match call.get(0) {
                0 => Err(fault::failed_check(&check, &(1..call.inputs).map(|word| call.get(word)).collect::<Vec<_>>())),
                _ => Ok(()),
            })
        }
        "__assertfail" => immediate(|cluster, call| {
            let message = read_text(cluster, call, call.get(0))?;
            let message = format!("assertion failed: {}", String::from_utf8_lossy(&message));
            let file =
                Some(1).filter(|_| call.inputs > 2).and_then(|word| read_text(cluster, call, call.get(word)).ok());
            let place = file.map(|file| format!("asserted at {}:{}", String::from_utf8_lossy(&file), call.u32(2)));
            Err(place.into_iter().fold(Error::new(Status::CHECK_FAILED, message), Error::with_note))
        }),
        "malloc" => pure(|call| memory::alloc_from_heap(call.get(0) as usize).unwrap_or(0)),
        "free" => immediate(|cluster, call| {
            // The quick check of an access trusts the pages that are held.
            cluster.held.release();
            // SAFETY: whoever launches a kernel vouches for what it frees.
            if call.get(0) == 0 { Ok(()) } else { unsafe { memory::free(call.get(0)) } }
        }),
        _ => None,
    }
}

/// Local memory lies apart from the stack, so that no access can damage that. A frame is known by where its words are.
fn local(cluster: &mut Cluster<'_>, call: Call, bytes: usize, align: usize, is_windowed: bool) -> Result<()> {
    /// What lies between two variables in the window.
    const GAP: u64 = 1024;
    let (locals, frame) = (&mut cluster.threads[call.thread].extras().locals, call.words as usize);
    locals.retain(|local| local.frame > frame || (local.frame == frame && local.site != call.site));
    let total = locals.iter().fold(bytes, |total, local| total.saturating_add(local.bytes));
    if total > LOCAL_BYTES {
        let message = format!("stack overflow: {total} bytes of local memory are over the limit of {LOCAL_BYTES}");
        return Err(Error::new(Status::HARDWARE_STACK_ERROR, message));
    }
    let mut memory = vec![GARBAGE; bytes + align.max(16)];
    let host = (memory.as_mut_ptr() as u64).next_multiple_of(align.max(16) as u64);
    let after = locals.iter().map(|local| local.start + local.bytes as u64).fold(LOCAL_WINDOW, u64::max);
    let start = if is_windowed { (after + GAP).next_multiple_of(align.max(16) as u64) } else { host };
    locals.push(Local { site: call.site, frame, start, host: host as *mut u8, bytes, _memory: memory });
    call.set(0, if is_windowed { start - LOCAL_WINDOW } else { start });
    Ok(())
}
