//! mbarriers, `cp.async`, and bulk copies without a tensor map.

use anyhow::Result;

use super::{Probe, check_all, noise_bytes};

/// Sets up `%bar`, at byte 4088, for this many arrivals.
pub fn mbarrier(arrivals: usize) -> String {
    format!(
        "%bar = at %smem[4088]
         nvvm.mbarrier.init %bar, %c{arrivals}, predicate = %first : !llvm.ptr<3>, i32, i1
         nvvm.fence.mbarrier.init
         nvvm.cluster.arrive
         nvvm.cluster.wait"
    )
}

/// Repeats a test of `%bar` a bounded number of times, so that a wrong model cannot hang a GPU.
pub fn wait(parity: &str) -> String {
    format!(
        "scf.while (%tries = %c0) : (i32) -> i32 {{
           %done = nvvm.mbarrier.try_wait %bar, {parity}, %c1000 : !llvm.ptr<3>, i32, i32 -> i1
           %next = arith.addi %tries, %c1 : i32
           %left = arith.select %done, %c100000, %next : i32
           %again = arith.cmpi ult, %left, %c100000 : i32
           scf.condition(%again) %next : i32
         }} do {{
         ^bb0(%tries: i32):
           scf.yield %tries : i32
         }}"
    )
}

#[test]
fn an_mbarrier_counts_arrivals_and_bytes() -> Result<()> {
    let steps = [
        ("", false),
        ("%state = nvvm.mbarrier.arrive.nocomplete %bar, %c2 : !llvm.ptr<3>, i32 -> i64", false),
        ("nvvm.mbarrier.expect_tx %bar, %c48 : !llvm.ptr<3>, i32", false),
        ("nvvm.mbarrier.arrive.expect_tx %bar, %c16 : !llvm.ptr<3>, i32", false),
        ("nvvm.mbarrier.complete_tx %bar, %c60 : !llvm.ptr<3>, i32", false),
        ("nvvm.mbarrier.complete_tx %bar, %c4 : !llvm.ptr<3>, i32", true),
        ("%then = nvvm.mbarrier.test.wait %bar, %state : !llvm.ptr<3>, i64 -> i1\nout %then : i1", true),
        ("nvvm.mbarrier.arrive_drop %bar : !llvm.ptr<3>", true),
        ("nvvm.mbarrier.arrive %bar, %c2 : !llvm.ptr<3>", false),
        ("nvvm.mbarrier.arrive %bar : !llvm.ptr<3>", false),
        ("%last = nvvm.mbarrier.arrive %bar : !llvm.ptr<3> -> i64", true),
    ];
    let (mut body, mut expected) = (mbarrier(3), Vec::new());
    for (n, (step, is_odd)) in steps.into_iter().enumerate() {
        body += &format!("\n{step}");
        for parity in 0..2 {
            body += &format!(
                "\n%r{n}_{parity} = nvvm.mbarrier.test.wait %bar, %c{parity} : !llvm.ptr<3>, i32 -> i1\nout %r{n}_{parity} : i1"
            );
        }
        expected.extend(step.contains("%then").then_some(1));
        expected.extend([is_odd, !is_odd].map(u32::from));
    }
    Probe::new(1, body + "\nnvvm.mbarrier.inval %bar : !llvm.ptr<3>").gives(|_| expected.clone())
}

#[test]
fn a_remote_arrival_publishes_a_remote_write() -> Result<()> {
    let body = format!(
        "{}
         %peer = arith.xori %b, %c1 : i32
         %cell = at %smem[%t * 4]
         %theirs = nvvm.mapa %cell, %peer : !llvm.ptr<3> -> !llvm.ptr<7>
         %their_bar = nvvm.mapa %bar, %peer : !llvm.ptr<3> -> !llvm.ptr<7>
         llvm.store %g, %theirs : i32, !llvm.ptr<7>
         nvvm.mbarrier.arrive %their_bar {{scope = #nvvm.mem_scope<cluster>}} : !llvm.ptr<7>
         nvvm.mbarrier.try_wait.parity %bar, %c0, %c1000 : !llvm.ptr<3>, i32, i32
         nvvm.fence.sc.cluster
         %value = llvm.load %cell : !llvm.ptr<3> -> i32
         out %value : i32",
        mbarrier(64)
    );
    Probe::new(64, body).cluster(2).gives(|g| vec![g as u32 ^ 64])
}

#[test]
fn cp_async_fills_with_zeros_and_completes_in_each_way() {
    let groups = "nvvm.cp.async.commit.group\nnvvm.cp.async.commit.group\nnvvm.cp.async.wait.group 1".to_owned();
    let arrival = format!("nvvm.cp.async.mbarrier.arrive %bar {{noinc = true}} : !llvm.ptr<3>\n{}", wait("%c0"));
    let extra = format!(
        "nvvm.cp.async.mbarrier.arrive %bar : !llvm.ptr<3>\nnvvm.mbarrier.arrive %bar : !llvm.ptr<3>\n{}",
        wait("%c0")
    );
    check_all([(4, &groups), (16, &groups), (8, &arrival), (16, &extra)], |&(size, completion)| {
        let body = format!(
            "{}
             %read = in i32
             %to = at %smem[%t * {size}]
             %from = at %data[%t * {size} + 1024]
             nvvm.cp.async.shared.global %to, %from, {size}, cache = ca, %read : !llvm.ptr<3>, !llvm.ptr<1>, i32
             {completion}
             dump {}",
            mbarrier(64),
            64 * size,
        );
        let data = noise_bytes(2048);
        let kept = |at: usize| if at % size < at / size % (size + 1) { data[1024 + at] } else { 0 };
        let expected: Vec<u8> = (0..64 * size).map(kept).collect();
        Probe::new(64, body).inputs(move |t| vec![(t % (size + 1)) as u32]).data(data).leaves(&expected)
    });
}

/// Block 0 loads for both; each sends half of that to the other; and each stores what it was sent.
#[test]
fn bulk_copies_load_multicast_pass_on_and_store() -> Result<()> {
    let body = format!(
        "{}
         %leads = arith.cmpi eq, %b, %c0 : i32
         %both = arith.constant 3 : i16
         nvvm.mbarrier.arrive.expect_tx %bar, %c256 : !llvm.ptr<3>, i32
         scf.if %leads {{
           %to = llvm.addrspacecast %smem : !llvm.ptr<3> to !llvm.ptr<7>
           nvvm.cp.async.bulk.shared.cluster.global %to, %data, %bar, %c256 multicast_mask = %both : !llvm.ptr<7>, !llvm.ptr<1>
         }}
         {}
         nvvm.mbarrier.arrive.expect_tx %bar, %c128 : !llvm.ptr<3>, i32
         nvvm.cluster.arrive
         nvvm.cluster.wait
         %peer = arith.xori %b, %c1 : i32
         %half = at %smem[%b * 128]
         %inbox = at %smem[512]
         %outbox = nvvm.mapa %inbox, %peer : !llvm.ptr<3> -> !llvm.ptr<7>
         %remote = nvvm.mapa %bar, %peer : !llvm.ptr<3> -> !llvm.ptr<7>
         %word = llvm.ptrtoint %remote : !llvm.ptr<7> to i32
         %their_bar = llvm.inttoptr %word : i32 to !llvm.ptr<3>
         nvvm.cp.async.bulk.shared.cluster.shared.cta %outbox, %half, %their_bar, %c128 : !llvm.ptr<7>, !llvm.ptr<3>
         {}
         %end = at %data[%b * 128 + 256]
         nvvm.cp.async.bulk.global.shared.cta %end, %inbox, %c128 : !llvm.ptr<1>, !llvm.ptr<3>
         nvvm.cp.async.bulk.commit.group
         nvvm.cp.async.bulk.wait_group 0
         nvvm.cluster.arrive
         nvvm.cluster.wait",
        mbarrier(1),
        wait("%c0"),
        wait("%c1"),
    );
    let data = noise_bytes(512);
    Probe::new(1, body).cluster(2).data(data.clone()).leaves(&[&data[..256], &data[128..256], &data[..128]].concat())
}
