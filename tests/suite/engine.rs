//! The engine's options and caches.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use mosaic::compiler::mlir22::Pass;
use mosaic::compiler::mlir22::melior::ir::BlockLike;
use mosaic::compiler::mlir22::melior::ir::attribute::StringAttribute;
use mosaic::compiler::mlir22::melior::ir::operation::OperationMutLike;
use mosaic::compiler::{Assembler, Options, Source};
use mosaic::{Arch, Artifact, Cache, DiskCache, Engine};

use crate::support;

/// A kernel that multiplies by `factor`, adds, and divides.
fn scale(factor: usize) -> Source {
    let text = format!(
        "gpu.module @m {{ gpu.func @k(%data: memref<f32>) kernel {{
           %factor = arith.constant {factor}.5 : f32
           %x = memref.load %data[] : memref<f32>
           %product = arith.mulf %x, %factor : f32
           %square = arith.mulf %x, %x : f32
           %sum = arith.addf %product, %square : f32
           %y = arith.divf %factor, %sum : f32
           memref.store %y, %data[] : memref<f32>
           gpu.return
         }} }}"
    );
    Source::new("scale.mlir", text)
}

/// Memory hits, disk hits and compiles.
fn counts(cache: &Cache) -> [u64; 3] {
    [cache.stats().memory_hits, cache.stats().disk_hits, cache.stats().compiles]
}

/// What a new process would get from `disk`, and how.
fn through(disk: &DiskCache, factor: usize) -> (Arc<Artifact>, [u64; 3]) {
    let cache = Cache::new(1 << 20, Some(disk.clone()));
    (cache.compile(&scale(factor), &Options::default()).unwrap(), counts(&cache))
}

fn files(folder: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(folder)
        .unwrap()
        .map(|file| file.unwrap().path())
        .filter(|file| !file.ends_with("mosaic.tally"))
        .collect()
}

#[test]
fn threads_that_ask_for_one_program_compile_it_once() {
    let cache = Cache::new(1 << 20, None);
    let ask = || cache.compile(&scale(1), &Options::default()).unwrap();
    let all = std::thread::scope(|scope| [(); 8].map(|()| scope.spawn(ask)).map(|thread| thread.join().unwrap()));
    assert!(all.iter().all(|artifact| Arc::ptr_eq(artifact, &all[0])));
    assert_eq!(counts(&cache), [7, 0, 1]);
    for _ in 0..2 {
        cache.compile(&Source::new("bad.mlir", "func.func"), &Options::default()).unwrap_err();
    }
    assert_eq!(counts(&cache), [7, 0, 3], "a failure must not be kept");
}

#[test]
fn each_option_changes_the_code_and_the_key() {
    let rename = Pass::new("rename", |context, module| {
        let mut inner = module.body().first_operation_mut().ok_or("the module is empty")?;
        inner.set_attribute("sym_name", StringAttribute::new(context, "renamed").into());
        Ok(())
    });
    type Shows = fn(&Artifact) -> bool;
    let plain = Options::default;
    let cases: [(Options, Shows); 7] = [
        (Options::new(Arch::SM_80), |artifact| artifact.ptx().contains(".target sm_80")),
        (Options::new(mosaic::Target::simulated(Arch::SM_90A)), |artifact| artifact.modules[0].simulated.is_some()),
        (plain().fast_math(true), |artifact| artifact.ptx().contains("div.approx")),
        (plain().line_info(true), |artifact| {
            artifact.ptx().contains("scale.mlir\"") && artifact.ptx().contains(".loc\t1 7 ")
        }),
        (plain().opt_level(0), |artifact| {
            artifact.modules[0].cubin.as_ref().is_some_and(|cubin| cubin.windows(5).any(|text| text == b"-O 0 "))
        }),
        (plain().assembler(Assembler::Driver), |artifact| artifact.modules[0].cubin.is_none()),
        (plain().pass(Pass::pipeline("cse")).pass(rename), |artifact| artifact.modules[0].name == "renamed"),
    ];
    let cache = Cache::new(1 << 20, None);
    let usual = cache.compile(&scale(1), &plain()).unwrap();
    for (options, shows) in cases {
        assert!(!shows(&usual) && shows(&cache.compile(&scale(1), &options).unwrap()), "{options:?}");
    }
    let error = cache.compile(&scale(1), &plain().pass(Pass::new("picky", |_, _| Err("no".into())))).unwrap_err();
    assert_eq!(error.to_string(), "error: the pass `picky` failed: no");
}

#[test]
fn both_caches_drop_what_was_used_longest_ago() {
    let folder = tempfile::tempdir().unwrap();
    let one = through(&DiskCache::new(folder.path().join("probe"), 1 << 20), 1).0.to_bytes().len();
    let disk = DiskCache::new(folder.path().join("small"), one as u64 * 5 / 2);
    let from_disk = [1, 2, 1, 3, 1, 2].map(|factor| through(&disk, factor).1[1]);
    assert_eq!((from_disk, disk.usage().unwrap().entries), ([0, 0, 1, 0, 1, 0], 2));

    let memory = Cache::new(one * 5 / 2, None);
    let compiles = [1, 2, 1, 3, 1, 2]
        .map(|factor| memory.compile(&scale(factor), &Options::default()).map(|_| counts(&memory)[2]).unwrap());
    assert_eq!(compiles, [1, 2, 2, 3, 3, 4]);
}

#[test]
fn a_bad_entry_costs_one_recompile() {
    let folder = tempfile::tempdir().unwrap();
    let disk = DiskCache::new(folder.path().join("cache"), 1 << 20);
    through(&disk, 2);
    let other = std::fs::read(&files(disk.folder())[0]).unwrap();
    disk.clear().unwrap();
    let (right, entry) = (through(&disk, 1).0, files(disk.folder()).remove(0));
    let whole = std::fs::read(&entry).unwrap();
    let mode = |path: &Path| std::fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!([mode(disk.folder()), mode(&entry)], [0o700, 0o600]);

    let flipped = whole.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at == 500)).collect();
    for (bytes, mode) in
        [(vec![], 0o600), (whole[..whole.len() / 2].to_vec(), 0o600), (flipped, 0o600), (other, 0o600), (whole, 0o666)]
    {
        std::fs::write(&entry, bytes).unwrap();
        std::fs::set_permissions(&entry, std::fs::Permissions::from_mode(mode)).unwrap();
        assert_eq!([through(&disk, 1), through(&disk, 1)], [(right.clone(), [0, 0, 1]), (right.clone(), [0, 1, 0])]);
    }
}

#[test]
fn a_folder_that_takes_nothing_costs_only_compiles() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("notes.txt"), "not the cache's").unwrap();
    for disk in [DiskCache::new(folder.path().join("notes.txt/cache"), 1 << 20), DiskCache::new(folder.path(), 100)] {
        assert_eq!([through(&disk, 1).1, through(&disk, 1).1], [[0, 0, 1]; 2]);
    }
    DiskCache::new(folder.path(), 100).clear().unwrap();
    assert_eq!(files(folder.path()), [folder.path().join("notes.txt")]);
}

#[test]
fn writers_that_race_leave_one_whole_entry() {
    let folder = tempfile::tempdir().unwrap();
    let disk = DiskCache::new(folder.path(), 1 << 20);
    let all = std::thread::scope(|scope| {
        [(); 6].map(|()| scope.spawn(|| through(&disk, 1).0)).map(|thread| thread.join().unwrap())
    });
    assert_eq!((through(&disk, 1), files(folder.path()).len()), ((all[5].clone(), [0, 1, 0]), 1));
}

#[test]
fn a_program_survives_its_file_and_still_runs() {
    let stream = support::stream();
    let source = support::read_source(&support::path("cases/run/tma_wgmma_gemm.mlir"));
    let artifact = mosaic::compiler::compile(&source, &Options::new(stream.device().target())).unwrap().artifact;
    let bundle = mosaic::Bundle::from_bytes(&artifact.to_bytes()).unwrap();
    assert_eq!(bundle.artifacts(), [artifact]);
    let (main, mut printed) = (stream.device().load_bundle(&bundle).unwrap().entry("main").unwrap(), Vec::new());
    // SAFETY: the program stays inside its own memory.
    unsafe { main.call_printing_to(&mut printed, &stream, &[]) }.unwrap();
    assert_eq!(printed, std::fs::read(support::path("cases/run/tma_wgmma_gemm.out")).unwrap());
}

#[test]
fn a_spill_is_a_warning_also_from_the_cache() {
    let text = "gpu.module @m { gpu.func @k(%data: memref<?x?xf32>) kernel attributes {known_block_size = array<i32: 1024, 1, 1>} {
        %c0 = arith.constant 0 : index
        %zero = arith.constant 0.0 : f32
        %tile = \"mosaic.load\"(%data, %zero, %c0, %c0) : (memref<?x?xf32>, f32, index, index) -> tensor<128x1024xf32>
        gpu.barrier
        \"mosaic.store\"(%tile, %data, %c0, %c0) : (tensor<128x1024xf32>, memref<?x?xf32>, index, index) -> ()
        gpu.return } }";
    let (seen, cache) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Cache::new(1 << 24, None)));
    let sink = seen.clone();
    let engine = Engine::new(support::stream().device())
        .cache(cache.clone())
        .on_warning(move |warning| sink.lock().unwrap().push(warning.to_owned()));
    for _ in 0..2 {
        engine.load_source(&Source::new("wide.mlir", text)).unwrap();
    }
    let seen = seen.lock().unwrap();
    assert!(
        counts(&cache) == [1, 0, 1]
            && seen.len() == 2
            && seen[1].starts_with("wide.mlir:1:")
            && seen[1].contains("spills"),
        "{seen:?}"
    );
}
