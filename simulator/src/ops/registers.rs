//! Special registers, and the addresses of shared variables.

use super::{Op, Read};
use crate::cluster::Cluster;
use crate::launch::{LIBRARY_SHARED, MULTIPROCESSORS, unflatten};
use crate::place::RANK_SHIFT;

pub(super) fn model(op: Op<'_>) -> Option<Read> {
    if op.name() == "sim.shared" {
        let variable = op.int("variable")?;
        return reading(move |cluster, thread| {
            cluster.rank(thread) << RANK_SHIFT | cluster.launch.shared[variable].start
        });
    }
    special_register(op.name().trim_start_matches("llvm.").strip_prefix("nvvm.read.ptx.sreg.")?)
}

fn reading(value: impl Fn(&Cluster<'_>, usize) -> usize + Send + Sync + 'static) -> Option<Read> {
    Some(Box::new(value))
}

fn special_register(name: &str) -> Option<Read> {
    let linear = |cluster: &Cluster<'_>, thread: usize| usize::from(cluster.threads[thread].linear);
    let lanes =
        |mask: fn(u32) -> u32| reading(move |cluster, thread| mask(1 << cluster.threads[thread].lane()) as usize);
    let (name, axis) = match name.rsplit_once('.') {
        Some((name, axis @ ("x" | "y" | "z"))) => (name, "xyz".find(axis)?),
        _ => (name, 0),
    };
    match name {
        "tid" => reading(move |cluster, thread| unflatten(linear(cluster, thread), cluster.launch.grid.threads)[axis]),
        "ntid" => reading(move |cluster, _| cluster.launch.grid.threads.0[axis]),
        "ctaid" => reading(move |cluster, thread| cluster.blocks[cluster.rank(thread)].index[axis]),
        "nctaid" => reading(move |cluster, _| cluster.launch.grid.blocks.0[axis]),
        "clusterid" => reading(move |cluster, _| unflatten(cluster.index, cluster.launch.clusters)[axis]),
        "nclusterid" => reading(move |cluster, _| cluster.launch.clusters.0[axis]),
        "cluster.ctaid" => {
            reading(move |cluster, thread| unflatten(cluster.rank(thread), cluster.launch.cluster)[axis])
        }
        "cluster.nctaid" => reading(move |cluster, _| cluster.launch.cluster.0[axis]),
        "cluster.ctarank" => reading(|cluster, thread| cluster.rank(thread)),
        "cluster.nctarank" => reading(|cluster, _| cluster.blocks.len()),
        "laneid" => reading(|cluster, thread| cluster.threads[thread].lane()),
        "warpid" => reading(move |cluster, thread| linear(cluster, thread) / 32),
        "warpsize" => reading(|_, _| 32),
        "nwarpid" => reading(|_, _| 64),
        "smid" => {
            reading(|cluster, thread| (cluster.index * cluster.blocks.len() + cluster.rank(thread)) % MULTIPROCESSORS)
        }
        "nsmid" => reading(|_, _| MULTIPROCESSORS),
        "gridid" => reading(|cluster, _| cluster.launch.operation.number as usize),
        "is.explicit.cluster" => reading(|cluster, _| cluster.launch.grid.cluster.is_some().into()),
        "lanemask.eq" => lanes(|own| own),
        "lanemask.lt" => lanes(|own| own - 1),
        "lanemask.le" => lanes(|own| own | (own - 1)),
        "lanemask.ge" => lanes(|own| !(own - 1)),
        "lanemask.gt" => lanes(|own| !(own | (own - 1))),
        "dynamic.smem.size" => reading(|cluster, _| cluster.launch.grid.shared_bytes),
        "reserved.smem.offset.1" => {
            reading(|cluster, thread| cluster.rank(thread) << RANK_SHIFT | LIBRARY_SHARED.start)
        }
        "total.smem.size" | "aggr.smem.size" => reading(|cluster, _| {
            let launch = cluster.launch;
            (launch.module.static_shared_bytes(launch.kernel) + launch.grid.shared_bytes).next_multiple_of(128)
        }),
        // Cooperative groups find the address of their workspace in these two, the upper half first.
        "envreg1" | "envreg2" => {
            let shift = if name == "envreg1" { 32 } else { 0 };
            reading(move |cluster, _| {
                cluster.launch.workspace.as_ref().map_or(0, |it| (it.as_ptr() as usize >> shift) & 0xffff_ffff)
            })
        }
        _ if name.starts_with("envreg") => reading(|_, _| 0),
        _ => None,
    }
}
