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

fn set(count: usize) -> String {
    format!("\"mosaic.set_registers\"() {{count = {count}}} : () -> ()")
}

#[test]
fn a_count_of_registers_lasts_past_its_branch() {
    let meet = "\"mosaic.sync\"() {scope = \"block\"} : () -> ()";
    let text = ptx(&format!("scf.if %first {{ {} }} {meet} scf.if %first {{ {} }}", set(40), set(104)));
    let lines = text.lines().filter(|line| line.contains("setmaxnreg"));
    let mut steps: Vec<String> = lines.map(|line| line.split_whitespace().collect()).collect();
    steps.sort();
    steps.dedup();
    assert_eq!(steps, ["setmaxnreg.dec.sync.aligned.u3240;", "setmaxnreg.inc.sync.aligned.u32104;"]);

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
