//! Every op of the tile dialect against answers that the host computes, across types, scopes, layouts and edges.

mod mistakes;
mod mma;
mod pipelining;
mod proxies;
mod registers;
mod roles;
mod shared;
mod tma;

use std::fmt::Write;

use mosaic::compiler::{self, Compiled, Options, Source};
use mosaic::runtime::{Arg, Buffer, Device, Grid, RawView, SimOptions};
use mosaic::{Arch, DType, bf16, f16};

/// The device under test. The simulator also counts bank conflicts, which a test here must allow.
fn device() -> Device {
    let device = Device::from_env().unwrap();
    if device.is_simulator() { Device::simulator(SimOptions::from_env().unwrap().bank_conflicts(true)) } else { device }
}

/// A value and its type, as they are written.
#[derive(Clone)]
struct Value {
    name: String,
    ty: String,
}

/// A host matrix of small whole numbers, which every type holds exactly.
#[derive(Clone, Debug, PartialEq)]
struct Matrix {
    dtype: DType,
    shape: Vec<usize>,
    values: Vec<f64>,
}

impl Matrix {
    fn from_fn(dtype: DType, [rows, columns]: [usize; 2], value: impl Fn(usize, usize) -> f64) -> Self {
        Self {
            dtype,
            shape: vec![rows, columns],
            values: (0..rows * columns).map(|at| value(at / columns, at % columns)).collect(),
        }
    }

    /// From -4 to 4, with no pattern along either axis.
    fn scattered(dtype: DType, shape: [usize; 2], seed: usize) -> Self {
        Self::from_fn(dtype, shape, |row, column| ((row * 131 + column * 71 + seed).pow(2) % 8191 % 9) as f64 - 4.0)
    }

    /// What an output starts as, so that a store that should not happen shows.
    fn blank(dtype: DType, shape: [usize; 2]) -> Self {
        Self::from_fn(dtype, shape, |_, _| 7.0)
    }

    fn get(&self, row: isize, column: isize) -> Option<f64> {
        let inside = (0..self.shape[0] as isize).contains(&row) && (0..self.shape[1] as isize).contains(&column);
        inside.then(|| self.at(row as usize, column as usize))
    }

    fn at(&self, row: usize, column: usize) -> f64 {
        self.values[row * self.shape[1] + column]
    }

    fn bytes(&self) -> Vec<u8> {
        let bits = |value: f64| -> u64 {
            let half = u64::from(f16::from_f64(value).to_bits());
            match self.dtype {
                DType::F64 => value.to_bits(),
                DType::F32 => (value as f32).to_bits().into(),
                DType::BF16 => bf16::from_f64(value).to_bits().into(),
                DType::F16 => half,
                DType::F8E5M2 => half >> 8,
                DType::F8E4M3 => half >> 8 & 0x80 | (half >> 7 & 0xff).saturating_sub(8 << 3),
                _ => value as i64 as u64,
            }
        };
        // Adding zero makes a negative zero positive.
        self.values
            .iter()
            .flat_map(|&value| bits(value + 0.0).to_le_bytes().into_iter().take(self.dtype.size()))
            .collect()
    }
}

/// Writes a kernel whose parameters are matrices.
struct Kernel {
    warps: usize,
    cluster: usize,
    /// The scope of the tiles that it makes.
    scope: &'static str,
    arch: Option<Arch>,
    params: Vec<Matrix>,
    /// How many bytes into its buffer each parameter starts.
    misalignment: usize,
    /// Whether it copies element by element, which may meet bank conflicts.
    may_conflict: bool,
    body: String,
    values: usize,
}

impl Kernel {
    fn new(warps: usize, scope: &'static str) -> Self {
        Self {
            warps,
            cluster: 1,
            scope,
            arch: None,
            params: vec![],
            misalignment: 0,
            may_conflict: false,
            body: String::new(),
            values: 0,
        }
    }

    fn param(&mut self, matrix: &Matrix) -> Value {
        self.params.push(matrix.clone());
        Value { name: format!("%p{}", self.params.len() - 1), ty: Self::memref_type(matrix) }
    }

    fn memref_type(matrix: &Matrix) -> String {
        format!("memref<{}{}>", "?x".repeat(matrix.shape.len()), matrix.dtype.mlir_name())
    }

    fn tile(&self, [rows, columns]: [usize; 2], dtype: DType) -> String {
        let encoding = if self.scope == "block" { String::new() } else { format!(", #mosaic.{}", self.scope) };
        format!("tensor<{rows}x{columns}x{}{encoding}>", dtype.mlir_name())
    }

    fn shared(shape: &[usize], dtype: DType) -> String {
        format!(
            "!mosaic.shared<tensor<{}{}>>",
            shape.iter().map(|size| format!("{size}x")).collect::<String>(),
            dtype.mlir_name()
        )
    }

    /// An op in its own syntax, whose result has the type `ty`.
    fn line(&mut self, text: &str, ty: &str) -> Value {
        self.values += 1;
        let name = format!("%v{}", self.values);
        writeln!(self.body, "{}{text}", if ty.is_empty() { String::new() } else { format!("{name} = ") }).unwrap();
        Value { name, ty: ty.to_owned() }
    }

    /// An op in the generic syntax. A name with no dialect is one of `mosaic`'s.
    fn op(&mut self, name: &str, operands: &[&Value], attrs: &str, ty: &str) -> Value {
        let list = |part: fn(&Value) -> &str| operands.iter().map(|value| part(value)).collect::<Vec<_>>().join(", ");
        let dialect = if name.contains('.') { "" } else { "mosaic." };
        self.line(
            &format!("\"{dialect}{name}\"({}) {{{attrs}}} : ({}) -> ({ty})", list(|v| &v.name), list(|v| &v.ty)),
            ty,
        )
    }

    fn index(&mut self, value: isize) -> Value {
        self.line(&format!("arith.constant {value} : index"), "index")
    }

    fn scalar(&mut self, dtype: DType, value: i32) -> Value {
        let (ty, point) = (dtype.mlir_name(), if dtype.is_float() { ".0" } else { "" });
        self.line(&format!("arith.constant {value}{point} : {ty}"), ty)
    }

    /// `step` times the number of the thread's scope in its block.
    fn per_scope(&mut self, step: usize) -> Value {
        let (warp, warps) = (self.line("gpu.subgroup_id : index", "index"), self.warps / self.scopes());
        self.line(&format!("affine.apply affine_map<(w) -> (w floordiv {warps} * {step})>({})", warp.name), "index")
    }

    fn scopes(&self) -> usize {
        match self.scope {
            "warp" => self.warps,
            "warpgroup" => self.warps / 4,
            _ => 1,
        }
    }

    /// Each scope loads the tile below that of the scope before it, with 3 outside the matrix.
    fn load(&mut self, matrix: &Matrix, shape: [usize; 2]) -> Value {
        let (memref, fill, row, column) =
            (self.param(matrix), self.scalar(matrix.dtype, 3), self.per_scope(shape[0]), self.index(0));
        self.op("load", &[&memref, &fill, &row, &column], "", &self.tile(shape, matrix.dtype))
    }

    fn pin(&mut self, tile: &Value, layout: &str) -> Value {
        if layout.is_empty() {
            tile.clone()
        } else {
            self.op("convert", &[tile], &format!("layout = \"{layout}\""), &tile.ty)
        }
    }

    /// Stores each scope's tile of `rows` rows below the last one's, and checks the whole.
    #[track_caller]
    fn expect(mut self, tile: &Value, rows: usize, expected: &Matrix) -> Compiled {
        let blank = Matrix::blank(expected.dtype, [expected.shape[0], expected.shape[1]]);
        let (memref, row, column) = (self.param(&blank), self.per_scope(rows), self.index(0));
        self.op("store", &[tile, &memref, &row, &column], "", "");
        self.expect_last(expected)
    }

    fn source(&self) -> Source {
        let params: Vec<String> = self
            .params
            .iter()
            .enumerate()
            .map(|(at, matrix)| format!("%p{at}: {}", Self::memref_type(matrix)))
            .collect();
        let cluster = if self.cluster > 1 {
            format!(", known_cluster_size = array<i32: {}, 1, 1>", self.cluster)
        } else {
            String::new()
        };
        let text = format!(
            "gpu.module @m {{ gpu.func @k({}) kernel attributes {{known_block_size = array<i32: {}, 1, 1>{cluster}}} {{\n{}gpu.return }} }}",
            params.join(", "),
            32 * self.warps,
            self.body
        );
        Source::new("tiles.mlir", text)
    }

    /// Runs one cluster, and checks the last parameter.
    #[track_caller]
    fn expect_last(self, expected: &Matrix) -> Compiled {
        let (device, source) = (device(), self.source());
        let stream = device.stream().unwrap();
        let text = String::from_utf8_lossy(source.bytes());
        let mut target = device.target();
        target.arch = self.arch.unwrap_or(target.arch);
        let options = Options::new(target);
        let compiled = compiler::compile(&source, &options).unwrap_or_else(|error| panic!("{error}\n{text}"));
        let kernel = stream.device().load(compiled.artifact.clone()).unwrap().kernel("k").unwrap();

        let upload = |matrix: &Matrix| stream.upload(&[vec![0; self.misalignment], matrix.bytes()].concat()).unwrap();
        let buffers: Vec<Buffer<u8>> = self.params.iter().map(upload).collect();
        let dense =
            |shape: &[usize]| (1..=shape.len()).map(|axis| shape[axis..].iter().product::<usize>() as isize).collect();
        let strides: Vec<Vec<isize>> = self.params.iter().map(|matrix| dense(&matrix.shape)).collect();
        let view = |at: usize| {
            let (matrix, address) = (&self.params[at], buffers[at].address() + self.misalignment as u64);
            // SAFETY: the buffer holds the matrix, and outlives the launch.
            Arg::from(unsafe { RawView::new(address, matrix.dtype, &matrix.shape, &strides[at], true) }.unwrap())
        };
        let args: Vec<Arg<'_>> = (0..buffers.len()).map(view).collect();
        // SAFETY: tile ops stay inside their memrefs.
        let launched = unsafe { kernel.launch(&stream, Grid::new(self.cluster, 32 * self.warps), &args) };
        let bytes = launched
            .and_then(|()| stream.download(buffers.last().unwrap()))
            .unwrap_or_else(|error| panic!("{error}\n{text}"));

        let (size, wanted) = (expected.dtype.size(), expected.bytes());
        let is_zero = |bytes: &[u8]| {
            expected.dtype.is_float() && bytes[size - 1] == 0x80 && bytes[..size - 1].iter().all(|&byte| byte == 0)
        };
        let got =
            bytes[self.misalignment..].chunks(size).map(|bytes| if is_zero(bytes) { &[0; 8][..size] } else { bytes });
        if let Some((at, (got, _))) = got.zip(wanted.chunks(size)).enumerate().find(|(_, (got, wanted))| got != wanted)
        {
            panic!(
                "element {at} of {:?} has the bytes {got:x?}, and should be {}\n{text}",
                expected.shape, expected.values[at]
            );
        }
        let conflicts = device.take_access_patterns();
        assert!(self.may_conflict || conflicts.is_empty(), "{}\n{text}", conflicts[0]);
        compiled
    }
}

/// How many conversions the compiler has reported.
fn conversions(compiled: &Compiled) -> usize {
    compiled.diagnostics.iter().filter(|diagnostic| diagnostic.message.starts_with("converts ")).count()
}
