//! Warpgroups that go different ways, and the registers that each has.

use mosaic::compiler::{self, Options};

use super::Kernel;

/// The PTX of three warpgroups that run `body`, in which `%first` tells the first from the others.
fn ptx(body: &str) -> String {
    let mut kernel = Kernel::new(12, "warpgroup");
    kernel.body = format!(
        "%c0 = index.constant 0  %c128 = index.constant 128  %thread = gpu.thread_id x
         %group = index.divu %thread, %c128  %first = index.cmp eq(%group, %c0)
         {body}\n"
    );
    compiler::compile(&kernel.source(), &Options::default()).unwrap_or_else(|error| panic!("{error}")).artifact.ptx()
}

/// The different `setmaxnreg` instructions that `body` becomes, sorted.
fn steps(body: &str) -> Vec<String> {
    let (text, pattern) = (ptx(body), regex::Regex::new(r"setmaxnreg\.(\w+)\S*\s+(\d+)").unwrap());
    let found = pattern.captures_iter(&text).map(|found| format!("{} {}", &found[1], &found[2]));
    found.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

fn set(count: usize) -> String {
    format!("\"mosaic.set_registers\"() {{count = {count}}} : () -> ()")
}

#[test]
fn a_count_of_registers_lasts_past_its_branch() {
    let meet = "\"mosaic.sync\"() {scope = \"block\"} : () -> ()";
    let twice = format!("scf.if %first {{ {} }} {meet} scf.if %first {{ {} }}", set(40), set(104));
    assert_eq!(steps(&twice), ["dec 40", "inc 104"]);

    let rounds =
        format!("%b = gpu.block_id x  scf.for %i = %c0 to %b step %c128 {{ {} }}", [104, 40, 168].map(set).join(" "));
    assert_eq!(steps(&rounds), ["dec 104", "dec 40", "inc 168"]);

    let (a, b) = ("!mosaic.shared<tensor<64x64xf16>>", "!mosaic.shared<tensor<64x320xf16>>");
    let sums = "tensor<64x320xf32, #mosaic.warpgroup>";
    let product = format!(
        "%a = \"mosaic.shared_alloc\"() : () -> {a}  %b = \"mosaic.shared_alloc\"() : () -> {b}
         %zeros = arith.constant dense<0.0> : {sums}
         %running = \"mosaic.mma\"(%a, %b, %zeros) : ({a}, {b}, {sums}) -> {sums}
         %done = \"mosaic.mma_wait\"(%running) : ({sums}) -> {sums}"
    );
    let text = ptx(&format!(
        "scf.if %first {{ {} }} else {{ {} }} scf.if %first {{}} else {{ {product} }}",
        set(40),
        set(232)
    ));
    assert!(text.contains("wgmma.mma_async"), "{text}");
}

#[test]
fn a_region_that_sees_only_shared_values_gives_one() {
    let text = ptx(r#"%is = memref.alloca_scope -> i1 {
          %b = gpu.block_id x  %zero = index.cmp eq(%b, %c0)  memref.alloca_scope.return %zero : i1
        }
        scf.if %is { "mosaic.sync"() {scope = "block"} : () -> () }"#);
    assert!(text.contains("bar.sync") || text.contains("barrier.sync"), "{text}");
}
