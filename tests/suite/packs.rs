//! Recording kernels into a pack, and running from one with no compiler.

use mosaic::compiler::{Options, Source};
use mosaic::operator::{Args, Operand, Operator, Runner, Schema};
use mosaic::prelude::*;
use mosaic::{Arch, DType, ErrorKind, Pack, Recorder};
use mosaic_kernels::Library;

use crate::hardening::random::rounds;
use crate::support;

#[kernel]
fn add(#[comptime] step: i32, x: &mut Tensor<i32, 1>) {
    x[thread::global_index()] += step;
}

fn added(engine: &Engine, step: i32) -> mosaic::Result<Vec<i32>> {
    let stream = engine.device().stream()?;
    let mut x = stream.upload(&[1, 2])?;
    engine.load(add(step))?.launch(&stream, Grid::new(1, 2), (&mut x,))?;
    Ok(stream.download(&x)?)
}

fn softmax(library: &Library, length: usize) -> mosaic_kernels::Result<Vec<bf16>> {
    let stream = library.engine().device().stream()?;
    let (x, mut y) = (stream.zeros::<bf16, 2>([3, length])?, stream.zeros([3, length])?);
    library.softmax(&stream, &x, &mut y)?;
    Ok(stream.download(&y)?)
}

/// The pack of what `run` loads on the device under test, by way of its file, and an engine that cannot compile.
fn recorded(run: impl FnOnce(&Engine)) -> (Pack, Engine) {
    let engine = Engine::new(&Device::from_env().unwrap());
    let recorder = Recorder::new([Options::new(engine.device().target())]);
    run(&engine.clone().record(&recorder));
    (Pack::from_bytes(recorder.finish().unwrap().as_bytes().to_vec()).unwrap(), engine.without_compiler())
}

fn assert_says(error: impl std::fmt::Display, parts: &[&str]) {
    let message = error.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn a_program_runs_from_what_it_recorded() {
    let source = support::read_source(&support::path("stored/program.mlir"));
    let (pack, bare) = recorded(|engine| {
        added(engine, 5).unwrap();
        softmax(&Library::new(engine), 64).unwrap();
        engine.load_source(&source).unwrap();
    });
    let engine = bare.clone().pack(&pack);
    assert_eq!((pack.kernel_count(), added(&engine, 5).unwrap()), (3, vec![6, 7]));
    assert_eq!(softmax(&Library::new(&engine), 32).unwrap(), [bf16::from_f32(1.0 / 32.0); 96]);
    engine.load_source(&Source::new("renamed.mlir", source.bytes())).unwrap().kernel("scale").unwrap();

    let error = added(&engine, 6).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_says(error, &["`add` is missing", "in no pack", "`Engine::record`", "`jit`"]);
    assert_says(softmax(&Library::new(&engine), 4096).unwrap_err(), &["`softmax` is missing", "warps: 4"]);
    assert_says(added(&bare, 5).unwrap_err(), &["has no pack"]);
    assert_eq!(added(&Engine::new(bare.device()).pack(&pack), 6).unwrap(), [7, 8]);
}

#[test]
fn a_closure_is_recorded_with_its_gemm() {
    let scaled = |engine: &Engine, factor: f32| -> mosaic_kernels::Result<Vec<f32>> {
        let stream = engine.device().stream()?;
        let (a, mut c) = (stream.upload(&[bf16::ONE; 64])?.reshape([8, 8])?, stream.zeros::<f32, 2>([8, 8])?);
        Library::new(engine).fuse::<()>(move |sums, _, ()| sums * factor).gemm(&stream, &a, &a, &mut c, ())?;
        Ok(stream.download(&c)?)
    };
    let (pack, bare) = recorded(|engine| drop(scaled(engine, 2.0).unwrap()));
    let engine = bare.pack(&pack);
    assert_eq!(scaled(&engine, 2.0).unwrap(), [16.0; 64]);
    assert_says(scaled(&engine, 3.0).unwrap_err(), &["is missing"]);
}

/// Its kernel depends on the size of the GPU.
fn sized_operator() -> Operator {
    Operator::new(Schema::new("step", "").updated("x", "i32[n]"), |plan| {
        plan.launch(add, 1 + i32::from(plan.multiprocessors() > 150), Grid::new(1, 1), (plan.output::<i32, 1>("x")?,))
    })
}

#[test]
fn a_call_is_recorded_with_no_device_for_gpus_of_every_size() {
    let recorder = Recorder::new([Arch::SM_90A, Arch::SM_86, Arch::SM_80].map(Options::new));
    recorder.add_call(&sized_operator(), Args::new().set("x", Operand::described(DType::I32, &[1], &[1], 0))).unwrap();
    let pack = recorder.finish().unwrap();
    // sm_86 shares the two kernels of sm_80.
    assert_eq!((pack.archs(), pack.kernel_count()), (vec![Arch::SM_80, Arch::SM_86, Arch::SM_90A], 4));

    let device = Device::simulator(Default::default());
    let (stream, runner) =
        (device.stream().unwrap(), Runner::new(&Engine::new(&device).without_compiler().pack(&pack)));
    let error = runner.call(&stream, &sized_operator(), Args::new().output("x", &mut stream.upload(&[0]).unwrap()));
    assert_says(error.unwrap_err(), &["[sm_80, sm_86, sm_90a]", "no code for the simulator"]);
}

#[test]
fn the_pack_that_has_a_call_decides_its_architecture() {
    let device = Device::simulator(Default::default());
    let by_arch = Operator::new(Schema::new("arch", "").updated("x", "i32[n]"), |plan| {
        plan.launch(add, plan.arch().sm() as i32, Grid::new(1, 1), (plan.output::<i32, 1>("x")?,))
    });
    let (stream, mut engine) = (device.stream().unwrap(), Engine::new(&device).without_compiler());
    let mut x = stream.upload(&[0]).unwrap();
    for (arch, operator) in [(Arch::SM_90A, &sized_operator()), (Arch::SM_80, &by_arch)] {
        let recorder = Recorder::new([support::options_for(&device, arch)]);
        recorder.add_call(operator, Args::new().output("x", &mut x)).unwrap();
        engine = engine.pack(&recorder.finish().unwrap());
    }
    Runner::new(&engine).call(&stream, &by_arch, Args::new().output("x", &mut x)).unwrap();
    assert_eq!(stream.download(&x).unwrap(), [80]);
}

#[test]
fn a_damaged_pack_is_an_error_and_never_another_kernel() {
    let (pack, bare) = recorded(|engine| drop(added(engine, 5).unwrap()));
    let bytes = pack.as_bytes();
    for (seed, mut random) in rounds(200) {
        let changed = random.damage(bytes);
        let ran =
            Pack::from_bytes(changed.clone()).map_err(Into::into).and_then(|it| added(&bare.clone().pack(&it), 5));
        assert_eq!(ran.is_ok(), changed == bytes, "seed {seed}");
    }
    let refusal = |bytes: &[u8]| Pack::from_bytes(bytes.to_vec()).unwrap_err();
    assert_says(refusal(b""), &["not a pack"]);
    assert_says(refusal(&bytes[..bytes.len() - 1]), &["damaged", "cut short"]);
    assert_says(refusal(&[&bytes[..8], &[2, 0, 0, 0]].concat()), &["format version 2", "update Mosaic"]);
    assert_says(Pack::open("no/such.pack").unwrap_err(), &["no/such.pack"]);
    assert_says(added(&bare.built_in_pack(b"\x89MOSPAK\n"), 5).unwrap_err(), &["damaged"]);
}

#[test]
fn a_stored_pack_opens_and_runs() {
    let (file, stream) = (support::path("stored/program-v1.pack"), support::stream());
    let source = support::read_source(&support::path("stored/program.mlir"));
    let engine = Engine::new(stream.device()).without_compiler().pack(&Pack::open(file).unwrap());
    let kernel = engine.load_source(&source).unwrap().kernel("scale").unwrap();
    // SAFETY: this is its signature, it checks `y`, and `x` is as long.
    let scale = unsafe { mosaic::Kernel::<(f32, &Tensor<f32, 1>, &mut Tensor<f32, 1>)>::from_untyped(kernel) };
    let (x, mut y) = (stream.upload(&[1.0f32, 2.0]).unwrap(), stream.zeros([2]).unwrap());
    scale.launch(&stream, Grid::new(1, 2), (3.0, &x, &mut y)).unwrap();
    assert_eq!(stream.download(&y).unwrap(), [3.0, 6.0]);
}
