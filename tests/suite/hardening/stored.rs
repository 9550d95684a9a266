//! Damaged files are refused or read, and never panic.

use mosaic::compiler::{self, Options, Source};
use mosaic::prelude::f16;
use mosaic::runtime::{Arg, Device, Grid, SimOptions};
use mosaic::tune::TuningFile;
use mosaic::{Bundle, Cache, DiskCache};
use sha2::{Digest, Sha256};

use super::GOOD;
use super::random::rounds;
use crate::support;

/// The checksum is made to match, so that the damage reaches the decoder, the loader and the argument checks. No code runs.
#[test]
fn artifacts() {
    let device = Device::simulator(SimOptions::default());
    let (stream, source) = (device.stream().unwrap(), support::read_source(&support::path("stored/program.mlir")));
    let mut artifact = compiler::compile(&source, &Options::new(device.target())).unwrap().artifact;
    artifact.modules.iter_mut().for_each(|module| (module.ptx, module.cubin, module.log) = Default::default());
    let mut described = artifact.clone();
    described.host = None;
    let (x, mut y) = (stream.upload(&[0f32; 4]).unwrap(), stream.upload(&[0f32; 4]).unwrap());
    let (files, mut loaded) = ([artifact.to_bytes(), described.to_bytes()], 0);
    for (seed, mut random) in rounds(3000) {
        let (header, body) = random.pick(&files).split_at(44);
        // Most of the file is machine code, and its end describes the kernels.
        let (kept, rest) = body.split_at(*random.pick(&[0, body.len() - 600]));
        let body = [kept, &random.damage(rest)].concat();
        let mut open = || {
            let program = device
                .load_bundle(&Bundle::from_bytes(&[&header[..12], &Sha256::digest(&body), &body].concat()).ok()?)
                .ok()?;
            for kernel in program.all_kernels() {
                kernel.info().params.iter().for_each(|param| drop(param.ty.to_string()));
                let (x, mut y) = (x.view(), y.view_mut());
                // SAFETY: a grid of no blocks runs nothing.
                let _ = unsafe {
                    kernel.launch(&stream, Grid::new(0, 1), &[Arg::scalar(1f32), x.raw().into(), y.raw().into()])
                };
            }
            Some(())
        };
        let opened = std::panic::catch_unwind(std::panic::AssertUnwindSafe(&mut open));
        loaded += opened.unwrap_or_else(|_| panic!("with the seed {seed}")).iter().count();
    }
    assert!(loaded > 100, "only {loaded} got as far as the loader");
}

#[test]
fn cache_entries() {
    let folder = tempfile::tempdir().unwrap();
    let compile = || {
        let cache = Cache::new(0, Some(DiskCache::new(folder.path(), 1 << 20)));
        cache.compile(&Source::new("good.mlir", GOOD), &Options::default()).unwrap()
    };
    let right = compile();
    let mut files = std::fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().path());
    let entry = files.find(|file| file.extension().is_some_and(|end| end == "mosaic")).unwrap();
    let whole = std::fs::read(&entry).unwrap();
    for (seed, mut random) in rounds(20) {
        let (header, body) = whole.split_at(*random.pick(&[80, whole.len()]));
        std::fs::write(&entry, [&random.damage(header), body].concat()).unwrap();
        assert_eq!(compile(), right, "with the seed {seed}");
    }
}

#[test]
fn tuning_files() {
    let (whole, file) =
        (std::fs::read(support::path("stored/tuning-v1.json")).unwrap(), tempfile::NamedTempFile::new().unwrap());
    let read = |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        TuningFile::new(file.path()).choices().is_ok()
    };
    let opened: Vec<bool> = rounds(1000).map(|(_, mut random)| read(&random.damage(&whole))).collect();
    assert!(opened.contains(&true) && opened.contains(&false));
    assert!(!read(
        format!(r#"{{"format":"mosaic-tuning","version":1,"choices":[],"a":{}"#, "[".repeat(1 << 20)).as_bytes()
    ));
}

/// `tests/stored/README.md` says how it was made.
#[test]
fn an_artifact_of_version_1_still_runs() {
    let stream = support::stream();
    let bundle = Bundle::from_bytes(&std::fs::read(support::path("stored/program-v1.mosaic")).unwrap()).unwrap();
    let program = stream.device().load_bundle(&bundle).unwrap();
    let (x, mut y) = (stream.upload(&[1f32, 2.0, 3.0]).unwrap(), stream.zeros::<f32, 1>([3]).unwrap());
    let mut run = |factor: f32, threads: Option<usize>| {
        let (x, mut view) = (x.view(), y.view_mut());
        let args = [Arg::scalar(factor), x.raw().into(), view.raw().into()];
        // SAFETY: the kernel checks its index.
        unsafe {
            match threads {
                Some(threads) => program.kernel("scale")?.launch(&stream, Grid::new(1, threads), &args)?,
                None => drop(program.entry("scaled")?.call(&stream, &args)?),
            }
        }
        stream.download(&y)
    };
    assert_eq!([run(2.0, Some(3)).unwrap(), run(3.0, None).unwrap()], [[2.0, 4.0, 6.0], [3.0, 6.0, 9.0]]);
    let error = run(2.0, Some(4)).unwrap_err().to_string();
    assert!(error.contains("program.mlir:10:") && error.contains("past the end"), "{error}");
}

#[test]
fn an_artifact_of_version_2_still_runs() {
    let stream = support::stream();
    let bundle = Bundle::from_bytes(&std::fs::read(support::path("stored/pipelined-v2.mosaic")).unwrap()).unwrap();
    let kernel = stream.device().load_bundle(&bundle).unwrap().kernel("square").unwrap();
    // TMA can take only the first.
    for depth in [40, 37] {
        let rows = Vec::from_iter((0..64 * depth).map(|at| f16::from_f32((at / depth % 5) as f32)));
        let (a, mut c) =
            (stream.upload(&rows).unwrap().reshape([64, depth]).unwrap(), stream.zeros::<f32, 2>([64, 64]).unwrap());
        // SAFETY: tiles are masked.
        unsafe { kernel.launch(&stream, Grid::new(1, 128), &[a.view().raw().into(), c.view_mut().raw().into()]) }
            .unwrap();
        let wanted = Vec::from_iter((0..64 * 64).map(|at| (at / 64 % 5 * (at % 64 % 5) * depth) as f32));
        assert_eq!(stream.download(&c).unwrap(), wanted);
    }
}
