//! Small kernels, written with little ceremony.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use mosaic::compiler::Source;
use mosaic::runtime::{Arg, Buffer, Grid, Stream, TensorMap};
use regex::Regex;

use crate::support;

type MakeMap = Box<dyn for<'a> Fn(&Stream, &'a Buffer<u8, 1>) -> TensorMap<'a>>;

/// A kernel around a body of MLIR, in which:
///
/// - `%t` is the thread's number in its block, `%b` the block's in the grid, and `%first` says whether `%t` is 0;
/// - `%c7` is the `i32` 7, and so on; `%all` is -1;
/// - `%data` points to a buffer, `%smem` to the dynamic shared memory, and `%map` to a tensor map if there is one;
/// - `%x = in TYPE` takes the thread's next input, and `out %x : TYPE` gives its next output;
/// - `%p = at %smem[%x * 4 + 16]` adds bytes to `%smem` or `%data`;
/// - `stage 64` copies that many bytes from `%data` to `%smem`, `dump 64` copies them back, and both have barriers.
///
/// Line `n` of the body is line `n` of `probe.mlir`.
pub struct Probe {
    body: String,
    grid: Grid,
    attributes: String,
    declarations: String,
    inputs: Box<dyn Fn(usize) -> Vec<u32>>,
    data: Vec<u8>,
    map: Option<MakeMap>,
}

/// What each thread of the grid put out, and the buffer afterwards.
pub struct Outcome {
    pub threads: Vec<Vec<u32>>,
    pub data: Vec<u8>,
}

const HELPERS: &str = "
  llvm.mlir.global external @smem() {addr_space = 3 : i32, alignment = 1024} : !llvm.array<0 x i8>
  func.func @copy(%to: !llvm.ptr, %from: !llvm.ptr, %bytes: i32, %t: i32, %threads: i32) {
    scf.for %i = %t to %bytes step %threads : i32 {
      %p = llvm.getelementptr %from[%i] : (!llvm.ptr, i32) -> !llvm.ptr, i8
      %q = llvm.getelementptr %to[%i] : (!llvm.ptr, i32) -> !llvm.ptr, i8
      %byte = llvm.load %p : !llvm.ptr -> i8
      llvm.store %byte, %q : i8, !llvm.ptr
    }
    return
  }";

impl Probe {
    pub fn new(threads: usize, body: impl Into<String>) -> Self {
        let (grid, inputs) = (Grid::new(1, threads).shared_bytes(4096), Box::new(|_| Vec::new()));
        Self {
            body: body.into(),
            grid,
            attributes: String::new(),
            declarations: String::new(),
            inputs,
            data: vec![0; 1024],
            map: None,
        }
    }

    pub fn grid(self, change: impl FnOnce(Grid) -> Grid) -> Self {
        Self { grid: change(self.grid), ..self }
    }

    pub fn blocks(mut self, count: usize) -> Self {
        self.grid.blocks = count.into();
        self
    }

    /// One cluster of this many blocks.
    pub fn cluster(self, count: usize) -> Self {
        self.blocks(count).grid(|grid| grid.cluster(count))
    }

    pub fn attributes(self, attributes: &str) -> Self {
        Self { attributes: attributes.into(), ..self }
    }

    /// Adds ops to the kernel's module.
    pub fn declarations(self, declarations: String) -> Self {
        Self { declarations, ..self }
    }

    /// The words that each thread of the grid takes in.
    pub fn inputs(self, inputs: impl Fn(usize) -> Vec<u32> + 'static) -> Self {
        Self { inputs: Box::new(inputs), ..self }
    }

    pub fn data(self, data: Vec<u8>) -> Self {
        Self { data, ..self }
    }

    pub fn map(self, map: impl for<'a> Fn(&Stream, &'a Buffer<u8, 1>) -> TensorMap<'a> + 'static) -> Self {
        Self { map: Some(Box::new(map)), ..self }
    }

    /// The source, and how many words each thread takes in and puts out.
    fn expand(&self) -> (Source, [usize; 2]) {
        let patterns = [
            r"^(%\w+) = in (.+)$",
            r"^out (%\w+) : (.+)$",
            r"^(%\w+) = at %(\w+)\[(?:(%\w+) \* (\d+))?(?: \+ )?(\d+)?\]$",
        ];
        let [input, output, address] = patterns.map(|pattern| Regex::new(pattern).unwrap());
        let (mut body, mut used) = (String::new(), [0, 0]);
        for (n, line) in self.body.lines().map(str::trim).enumerate() {
            let mut slot = |side: usize, base: &str, ty: &str| {
                let at = used[side];
                used[side] += if ty.contains("64") { 2 } else { 1 };
                format!("%slot{n} = llvm.getelementptr %{base}[{at}] : (!llvm.ptr) -> !llvm.ptr, i32")
            };
            let sync = "nvvm.fence.proxy {kind = #nvvm.proxy_kind<async>} gpu.barrier";
            let copy = |to: &str, from: &str, bytes: &str| {
                format!(
                    "func.call @copy(%{to}, %{from}, %c{bytes}, %t, %threads) : (!llvm.ptr, !llvm.ptr, i32, i32, i32) -> ()"
                )
            };
            body += &if let Some((_, [name, ty])) = input.captures(line).map(|found| found.extract()) {
                format!("{} {name} = llvm.load %slot{n} : !llvm.ptr -> {ty}", slot(0, "ins", ty))
            } else if let Some((_, [name, ty])) = output.captures(line).map(|found| found.extract()) {
                let (widen, name, ty) = match ty {
                    "i1" => (format!("%bit{n} = arith.extui {name} : i1 to i32"), format!("%bit{n}"), "i32"),
                    _ => (String::new(), name.to_owned(), ty),
                };
                format!("{widen} {} llvm.store {name}, %slot{n} : {ty}, !llvm.ptr", slot(1, "outs", ty))
            } else if let Some(found) = address.captures(line) {
                let part = |index, default| found.get(index).map_or(default, |part| part.as_str());
                let ty = if &found[2] == "smem" { "!llvm.ptr<3>" } else { "!llvm.ptr<1>" };
                let scaled = format!("%scaled{n} = arith.muli {}, %c{} : i32", part(3, "%c0"), part(4, "0"));
                let sum = format!("%sum{n} = arith.addi %scaled{n}, %c{} : i32", part(5, "0"));
                format!(
                    "{scaled} {sum} {} = llvm.getelementptr %{}[%sum{n}] : ({ty}, i32) -> {ty}, i8",
                    &found[1], &found[2]
                )
            } else if let Some(bytes) = line.strip_prefix("stage ") {
                format!("{} {sync}", copy("any_smem", "any_data", bytes))
            } else if let Some(bytes) = line.strip_prefix("dump ") {
                format!("gpu.barrier {}", copy("any_data", "any_smem", bytes))
            } else {
                line.to_owned()
            };
            body += "\n";
        }
        let pointer = |name: &str| {
            format!(
                "%{name}_index = memref.extract_aligned_pointer_as_index %{name}_buffer : memref<?xi8> -> index
                 %{name}_word = arith.index_cast %{name}_index : index to i64
                 %any_{name} = llvm.inttoptr %{name}_word : i64 to !llvm.ptr "
            )
        };
        let linear = |name: &str, index: &str, size: &str| {
            let reads = ["x", "y", "z"].map(|axis| {
                format!("%{name}_{axis} = nvvm.read.ptx.sreg.{index}.{axis} : i32 %{name}_n{axis} = nvvm.read.ptx.sreg.{size}.{axis} : i32 ")
            });
            format!(
                "{} %{name}_1 = arith.muli %{name}_z, %{name}_ny : i32 %{name}_2 = arith.addi %{name}_1, %{name}_y : i32
                 %{name}_3 = arith.muli %{name}_2, %{name}_nx : i32 %{name} = arith.addi %{name}_3, %{name}_x : i32 ",
                reads.concat()
            )
        };
        let records = [("ins", "input", used[0]), ("outs", "output", used[1])].map(|(name, base, words)| {
            format!("%{name} = llvm.getelementptr %any_{base}[%g] : (!llvm.ptr, i32) -> !llvm.ptr, !llvm.array<{words} x i32> ")
        });
        let numbers = Regex::new(r"%c(\d+)\b").unwrap();
        let numbers: BTreeSet<&str> =
            numbers.captures_iter(&body).map(|found| found.extract::<1>().1[0]).chain(["0"]).collect();
        let constants: String =
            numbers.iter().map(|number| format!("%c{number} = arith.constant {number} : i32 ")).collect();
        // Only the parameter's 128 bytes matter, and not what its type says of them.
        let ty = "!nvgpu.tensormap.descriptor<tensor = memref<16xi8, 3>, swizzle = none, l2promo = none, oob = zero, interleave = none>";
        let map = [
            format!(", %typed: {ty}"),
            format!("%map = builtin.unrealized_conversion_cast %typed : {ty} to !llvm.ptr"),
        ];
        let [map_param, map_cast] = if self.map.is_some() { map } else { Default::default() };
        let head = format!(
            "gpu.module @m {{ gpu.func @probe(%input_buffer: memref<?xi8>, %output_buffer: memref<?xi8>,
               %data_buffer: memref<?xi8>{map_param}) kernel attributes {{{}}} {{ {map_cast}
             {constants} %all = arith.constant -1 : i32 %threads = arith.constant {} : i32 {} {} {}
             %before = arith.muli %b, %threads : i32 %g = arith.addi %before, %t : i32 {}
             %first = arith.cmpi eq, %t, %c0 : i32
             %data = llvm.addrspacecast %any_data : !llvm.ptr to !llvm.ptr<1>
             %smem = llvm.mlir.addressof @smem : !llvm.ptr<3>
             %any_smem = llvm.addrspacecast %smem : !llvm.ptr<3> to !llvm.ptr ",
            self.attributes,
            self.grid.threads.count(),
            ["input", "output", "data"].map(pointer).concat(),
            linear("t", "tid", "ntid"),
            linear("b", "ctaid", "nctaid"),
            records.concat(),
        );
        let head = head.split_whitespace().collect::<Vec<_>>().join(" ");
        (Source::new("probe.mlir", format!("{head} {body} gpu.return }} {HELPERS} {} }}", self.declarations)), used)
    }

    pub fn run_on(&self, stream: &Stream) -> Result<Outcome> {
        let (source, [input_words, output_words]) = self.expand();
        let count = self.grid.blocks.count() * self.grid.threads.count();
        let inputs: Vec<u32> = (0..count).flat_map(&self.inputs).collect();
        assert_eq!(inputs.len(), count * input_words, "the inputs do not fit the kernel");
        let kernel = support::load(stream, &source)?.kernel("probe")?;
        let (mut input, data) = (stream.upload(&super::bytes(&inputs))?, stream.upload(&self.data)?);
        let mut output = stream.zeros::<u8, 1>([4 * count * output_words])?;
        // SAFETY: the buffer outlives the view, and the kernel alone uses it.
        let shared = unsafe { mosaic::runtime::ViewMut::<u8, 1>::from_raw_mut(data.address(), [self.data.len()], [1]) };
        let mut views = [input.view_mut(), output.view_mut(), shared?];
        let map = self.map.as_ref().map(|make| make(stream, &data));
        let mut args: Vec<Arg<'_>> = views.iter_mut().map(|view| view.raw().into()).collect();
        args.extend(map.iter().map(Arg::TensorMap));
        // SAFETY: a probe that leaves its memory runs only on the simulator.
        unsafe { kernel.launch(stream, self.grid, &args)? };
        drop(args);
        let words: Vec<u32> =
            stream.download(&output)?.chunks(4).map(|word| u32::from_le_bytes(word.try_into().unwrap())).collect();
        let threads = (0..count).map(|thread| words[thread * output_words..][..output_words].to_vec()).collect();
        Ok(Outcome { threads, data: stream.download(&data)? })
    }

    /// Runs it on the device under test.
    pub fn run(&self) -> Result<Outcome> {
        // Opening a GPU takes longer than a probe does, so one stream keeps it open.
        static OPEN: LazyLock<Stream> = LazyLock::new(support::stream);
        self.run_on(&OPEN.device().stream()?)
    }

    /// Fails unless each thread puts out `expected(thread)`.
    pub fn gives(&self, expected: impl Fn(usize) -> Vec<u32>) -> Result<()> {
        for (thread, got) in self.run()?.threads.into_iter().enumerate() {
            let expected = expected(thread);
            if let Some(word) = (0..got.len().max(expected.len())).find(|&word| got.get(word) != expected.get(word)) {
                let inputs = (self.inputs)(thread).into_iter().take(3).collect::<Vec<_>>();
                bail!(
                    "thread {thread}, word {word}: {:x?}, not {:x?}; inputs {inputs:x?}",
                    got.get(word),
                    expected.get(word)
                );
            }
        }
        Ok(())
    }

    /// Fails unless the buffer then starts with `expected`.
    pub fn leaves(&self, expected: &[u8]) -> Result<()> {
        let got = self.run()?.data;
        match (0..expected.len()).find(|&at| got[at] != expected[at]) {
            Some(at) => {
                let range = at..(at + 16).min(expected.len());
                bail!("from byte {at}: {:x?}, not {:x?}", &got[range.clone()], &expected[range])
            }
            None => Ok(()),
        }
    }
}
