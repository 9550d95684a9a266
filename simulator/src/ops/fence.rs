//! Memory fences and proxy fences.

use super::{Op, Run, immediate, nothing};
use crate::clock::{Fence, Reach};
use crate::place::{Ordering, Scope};

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    let full = |scope: Scope| memory(Ordering { acquires: true, releases: true, scope });
    let scope = |name: &str| match op.case(name) {
        "singlethread" | "block" | "cta" => Scope::Block,
        "cluster" => Scope::Cluster,
        _ => Scope::Device,
    };
    let shared = |other_shared: bool| proxy(Reach { global: false, own_shared: true, other_shared, reads: true });
    let acquires = op.case("order") == "acquire";
    match (op.name(), op.case("kind")) {
        ("llvm.fence", _) => {
            // LLVM's numbers for `acquire` and `release`.
            let ordering = op.int("ordering")?;
            memory(Ordering { acquires: ordering != 5, releases: ordering != 4, scope: scope("syncscope") })
        }
        ("sim.fence", _) => {
            memory(Ordering { acquires: op.case("order") != "release", releases: !acquires, scope: Scope::of(op.0) })
        }
        ("nvvm.memory.barrier", _) => full(scope("scope")),
        ("llvm.nvvm.membar.cta", _) => full(Scope::Block),
        ("nvvm.fence.sc.cluster", _) => full(Scope::Cluster),
        ("llvm.nvvm.membar.gl" | "llvm.nvvm.membar.sys", _) => full(Scope::Device),
        ("nvvm.fence.sync_restrict", _) => memory(Ordering { acquires, releases: !acquires, scope: Scope::Cluster }),
        ("nvvm.fence.proxy", "async") => {
            proxy(Reach { global: true, own_shared: true, other_shared: true, reads: true })
        }
        ("nvvm.fence.proxy", "async.global") => {
            proxy(Reach { global: true, own_shared: false, other_shared: false, reads: true })
        }
        ("nvvm.fence.proxy", "async.shared") => shared(op.case("space") == "cluster"),
        ("nvvm.fence.proxy.sync_restrict", _) => shared(acquires),
        ("nvvm.fence.proxy" | "nvvm.fence.proxy.acquire" | "nvvm.fence.proxy.release", _) => nothing(),
        ("nvvm.fence.mbarrier.init", _) => nothing(),
        _ => None,
    }
}

fn memory(ordering: Ordering) -> Option<Run> {
    immediate(move |cluster, call| {
        cluster.fence(call.thread, ordering);
        Ok(())
    })
}

fn proxy(reach: Reach) -> Option<Run> {
    immediate(move |cluster, call| {
        let thread = &mut cluster.threads[call.thread];
        let fence = || Fence { reach, time: thread.time, clock: thread.clock.clone() };
        cluster.fences.add(call.thread, fence());
        // Only a kernel with global atomics can order anything between clusters.
        if reach.global && cluster.launch.kernel.serial {
            cluster.timeline.add_fence(cluster.launch.packing.cluster(cluster.origin), call.thread, fence());
        }
        thread.time = cluster.timeline.after(thread.time);
        Ok(())
    })
}
