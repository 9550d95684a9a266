//! Special registers, barriers, atomics, and the kinds of memory.

use anyhow::Result;
use mosaic::Status;
use mosaic::runtime::{Error, Grid};

use super::{Combine, Probe, bytes, lines, noise};

#[test]
fn special_registers_describe_a_grid_of_clusters() -> Result<()> {
    let (blocks, threads, cluster) = ([4, 2, 6], [5, 4, 2], [2, 1, 3]);
    let triples = ["tid", "ntid", "ctaid", "nctaid", "clusterid", "nclusterid", "cluster.ctaid", "cluster.nctaid"];
    let mut names: Vec<String> =
        triples.iter().flat_map(|name| ["x", "y", "z"].map(|axis| format!("{name}.{axis}"))).collect();
    names.extend(["cluster.ctarank", "cluster.nctarank", "laneid", "warpsize", "dynamic.smem.size"].map(String::from));
    names.extend(["eq", "lt", "le", "ge", "gt"].map(|which| format!("lanemask.{which}")));
    let body = lines(names.len(), |n| format!("%r{n} = nvvm.read.ptx.sreg.{} : i32\nout %r{n} : i32", names[n]));
    Probe::new(1, body).grid(|_| Grid::new(blocks, threads).cluster(cluster).shared_bytes(48)).gives(|g| {
        let split = |n: usize, [x, y, _]: [usize; 3]| [n % x, n / x % y, n / x / y];
        let (block, lane) = (split(g / 40, blocks), g % 40 % 32);
        let [outer, inner, clusters] = [0, 1, 2].map(|which| {
            [0, 1, 2].map(|axis| {
                [block[axis] / cluster[axis], block[axis] % cluster[axis], blocks[axis] / cluster[axis]][which]
            })
        });
        let mut words = [split(g % 40, threads), threads, block, blocks, outer, clusters, inner, cluster].concat();
        words.extend([inner[0] + 2 * inner[2], 6, lane, 32, 48]);
        words.extend([1 << lane, (1 << lane) - 1, (2 << lane) - 1, !0 << lane, !1 << lane]);
        words.into_iter().map(|word| word as u32).collect()
    })
}

#[test]
fn barriers_reduce_a_predicate() -> Result<()> {
    let body = lines(9, |n| {
        let (kind, limit) = (["popc", "and", "or"][n % 3], [0, 41, 200][n / 3]);
        format!(
            "%p{n} = arith.cmpi ult, %t, %c{limit} : i32
             %w{n} = arith.extui %p{n} : i1 to i32
             %r{n} = nvvm.barrier #nvvm.reduction<{kind}> %w{n} -> i32
             out %r{n} : i32"
        )
    });
    Probe::new(80, body).gives(|_| vec![0, 0, 0, 41, 0, 1, 80, 1, 1])
}

#[test]
fn named_barriers_pass_values_between_two_of_three_warps() -> Result<()> {
    let body = "%lane = nvvm.read.ptx.sreg.laneid : i32
         %warp = arith.divui %t, %c32 : i32
         %cell = at %smem[%lane * 4]
         %makes = arith.cmpi eq, %warp, %c2 : i32
         %takes = arith.cmpi eq, %warp, %c0 : i32
         %total = scf.for %i = %c0 to %c5 step %c1 iter_args(%sum = %c0) -> i32 : i32 {
           scf.if %makes {
             %value = arith.muli %i, %t : i32
             llvm.store %value, %cell : i32, !llvm.ptr<3>
             nvvm.barrier.arrive id = %c1 number_of_threads = %c64
             nvvm.barrier id = %c15 number_of_threads = %c64
           }
           %got = scf.if %takes -> i32 {
             nvvm.barrier id = %c1 number_of_threads = %c64
             %value = llvm.load %cell : !llvm.ptr<3> -> i32
             nvvm.barrier.arrive id = %c15 number_of_threads = %c64
             scf.yield %value : i32
           } else {
             scf.yield %c0 : i32
           }
           %next = arith.addi %sum, %got : i32
           scf.yield %next : i32
         }
         out %total : i32";
    Probe::new(96, body).gives(|t| vec![if t < 32 { 10 * (t as u32 + 64) } else { 0 }])
}

#[test]
fn blocks_of_a_cluster_read_write_and_add_to_each_others_memory() -> Result<()> {
    let body = "%own = at %smem[%t * 4]
         %inbox = at %smem[%t * 4 + 256]
         %counter = at %smem[512]
         llvm.store %g, %own : i32, !llvm.ptr<3>
         scf.if %first {
           llvm.store %c0, %counter : i32, !llvm.ptr<3>
         }
         nvvm.cluster.arrive
         nvvm.cluster.wait
         %after = arith.addi %b, %c1 : i32
         %next = arith.remui %after, %c4 : i32
         %theirs = nvvm.mapa %own, %next : !llvm.ptr<3> -> !llvm.ptr<7>
         %read = llvm.load %theirs : !llvm.ptr<7> -> i32
         %any_inbox = llvm.addrspacecast %inbox : !llvm.ptr<3> to !llvm.ptr
         %outbox = nvvm.mapa %any_inbox, %next : !llvm.ptr -> !llvm.ptr
         llvm.store %g, %outbox : i32, !llvm.ptr
         %central = nvvm.mapa %counter, %c2 : !llvm.ptr<3> -> !llvm.ptr<7>
         %old = llvm.atomicrmw add %central, %c1 monotonic : !llvm.ptr<7>, i32
         nvvm.cluster.arrive
         nvvm.cluster.wait
         %sent = llvm.load %inbox : !llvm.ptr<3> -> i32
         %count = llvm.load %counter : !llvm.ptr<3> -> i32
         out %read : i32
         out %sent : i32
         out %count : i32";
    let expected = |g: u32| vec![(g + 64) % 256, (g + 192) % 256, if g / 64 == 2 { 256 } else { 0 }];
    Probe::new(64, body).cluster(4).gives(|g| expected(g as u32))
}

#[test]
fn atomics_combine_the_values_of_all_blocks() -> Result<()> {
    let kinds: [(&str, Combine); 8] = [
        ("add", u32::wrapping_add),
        ("sub", u32::wrapping_sub),
        ("_and", |a, b| a & b),
        ("_or", |a, b| a | b),
        ("_xor", |a, b| a ^ b),
        ("min", |a, b| (a as i32).min(b as i32) as u32),
        ("umax", u32::max),
        ("umin", u32::min),
    ];
    let update = |n: usize| {
        format!(
            "%p{n} = at %data[{}]\n%o{n} = llvm.atomicrmw {} %p{n}, %x monotonic : !llvm.ptr<1>, i32",
            4 * n,
            kinds[n].0
        )
    };
    let value = |g: usize| noise(g) & !0xf0 | 0xf00;
    let expected = kinds.map(|(_, combine)| (0..700).map(value).fold(0x5555_5555, combine));
    let probe = Probe::new(100, format!("%x = in i32\n{}", lines(8, update))).blocks(7).data(vec![0x55; 32]);
    probe.inputs(move |g| vec![value(g)]).leaves(&bytes(&expected))
}

/// Every block waits for every other, and then reads what its neighbour wrote.
#[test]
fn a_cooperative_grid_can_synchronise() -> Result<()> {
    let body = "%own = at %data[%g * 4 + 4]
         llvm.store %g, %own : i32, !llvm.ptr<1>
         gpu.barrier
         scf.if %first {
           nvvm.memory.barrier #nvvm.mem_scope<gpu>
           %old = llvm.atomicrmw add %data, %c1 monotonic : !llvm.ptr<1>, i32
           scf.while : () -> () {
             %seen = llvm.load %data atomic acquire {alignment = 4} : !llvm.ptr<1> -> i32
             %early = arith.cmpi ult, %seen, %c20 : i32
             scf.condition(%early)
           } do {
             nvvm.nanosleep %c20
             scf.yield
           }
         }
         gpu.barrier
         %far = arith.subi %c799, %g : i32
         %theirs = at %data[%far * 4 + 4]
         %value = llvm.load %theirs : !llvm.ptr<1> -> i32
         out %value : i32";
    Probe::new(40, body).blocks(20).grid(Grid::cooperative).data(vec![0; 3204]).gives(|g| vec![799 - g as u32])
}

#[test]
fn a_lock_guards_a_plain_counter() -> Result<()> {
    let body = "%counter = at %data[4]
         scf.while : () -> () {
           %pair = llvm.cmpxchg %data, %c0, %c1 acquire monotonic : !llvm.ptr<1>, i32
           %won = llvm.extractvalue %pair[1] : !llvm.struct<(i32, i1)>
           scf.if %won {
             %old = llvm.load %counter : !llvm.ptr<1> -> i32
             %new = arith.addi %old, %c1 : i32
             llvm.store %new, %counter : i32, !llvm.ptr<1>
             llvm.store %c0, %data atomic release {alignment = 4} : i32, !llvm.ptr<1>
           }
           %false = arith.constant false
           %lost = arith.cmpi eq, %won, %false : i1
           scf.condition(%lost)
         } do {
           scf.yield
         }";
    Probe::new(40, body).blocks(5).leaves(&bytes(&[0, 200]))
}

#[test]
fn local_arrays_masked_vectors_and_block_copies() -> Result<()> {
    let body = "%local = llvm.alloca %c8 x i32 : (i32) -> !llvm.ptr
         %row = at %data[%t * 32]
         \"llvm.intr.memcpy\"(%local, %row, %c32) <{isVolatile = false}> : (!llvm.ptr, !llvm.ptr<1>, i32) -> ()
         %which = arith.remui %t, %c8 : i32
         %cell = llvm.getelementptr %local[%which] : (!llvm.ptr, i32) -> !llvm.ptr, i32
         %picked = llvm.load %cell : !llvm.ptr -> i32
         out %picked : i32
         %words = memref.view %data_buffer[%zero][] : memref<?xi8> to memref<256xi32>
         %start = arith.addi %t, %c225 : i32
         %from = arith.index_cast %start : i32 to index
         %end = arith.constant 256 : index
         %left = arith.subi %end, %from : index
         %mask = vector.create_mask %left : vector<4xi1>
         %ones = arith.constant dense<1> : vector<4xi32>
         %tail = vector.maskedload %words[%from], %mask, %ones : memref<256xi32>, vector<4xi1>, vector<4xi32> into vector<4xi32>
         %sum = vector.reduction <add>, %tail : vector<4xi32> into i32
         out %sum : i32";
    let word = |index: usize| if index < 256 { noise(index) } else { 1 };
    let probe = Probe::new(32, format!("%zero = arith.constant 0 : index\n{body}"));
    let probe = probe.data(bytes(&(0..256).map(word).collect::<Vec<_>>()));
    probe.gives(|t| vec![word(8 * t + t % 8), (225..229).map(|at| word(at + t)).fold(0, u32::wrapping_add)])
}

#[test]
fn warpgroups_trade_registers() -> Result<()> {
    let body = "%group = arith.divui %t, %c128 : i32
         %gives = arith.cmpi eq, %group, %c2 : i32
         scf.if %gives {
           nvvm.setmaxregister decrease 40
         } else {
           nvvm.setmaxregister increase 232
         }
         nvvm.griddepcontrol wait
         nvvm.griddepcontrol launch_dependents
         out %group : i32";
    let probe = Probe::new(384, body).attributes("nvvm.maxntid = array<i32: 384, 1, 1>, nvvm.minctasm = 1 : i32");
    probe.gives(|t| vec![t as u32 / 128])
}

#[test]
fn a_block_over_its_declared_bound_is_refused() {
    let launch = |threads| Probe::new(threads, "").attributes("nvvm.maxntid = array<i32: 64, 1, 1>").run().map(drop);
    launch(64).unwrap();
    let error: Error = launch(65).unwrap_err().downcast().unwrap();
    assert!(error.status() == Status::INVALID_VALUE && error.message().contains("limit of 64"), "{error}");
}
