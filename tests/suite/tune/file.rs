//! Storing choices. The fake driver is the GPU: there, a launch takes longer the more shared memory it asks for.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use mosaic::compiler::Options;
use mosaic::prelude::*;
use mosaic::runtime::SimOptions;
use mosaic::tune::TuningFile;

use super::{Flaw, Rig, SOUND, counted};
use crate::driver_failures::fake::with_driver;
use crate::{heap, support};

fn on_fake_gpu() -> Rig {
    Rig::on(Device::cuda(0).unwrap().stream().unwrap())
}

/// Smaller blocks are faster.
fn grid(config: &(Flaw, usize)) -> Grid {
    super::grid(config).shared_bytes(config.1)
}

/// Launches as a new process would. Gives the chosen block size, and whether it had to tune.
fn launch(rig: &mut Rig, path: &Path, configs: &[(Flaw, usize)], class: usize) -> (usize, bool) {
    let (tuner, runs) = counted(rig.tuner(configs).file(Some(path.into())));
    (tuner.launch_in_class(&rig.stream, &[class], grid, (&rig.x, &mut rig.y)).unwrap().1, runs() == 1)
}

#[test]
fn a_choice_holds_until_the_candidates_or_the_options_change() {
    with_driver(&[], |_| {
        let (mut rig, folder) = (on_fake_gpu(), tempfile::tempdir().unwrap());
        let path = &folder.path().join("new folder/tuning.json");
        assert_eq!([launch(&mut rig, path, &SOUND, 0), launch(&mut rig, path, &SOUND, 0)], [(4, true), (4, false)]);
        assert_eq!(launch(&mut rig, path, &SOUND, 1), (4, true));
        assert_eq!(launch(&mut rig, path, &[SOUND[0], SOUND[2]], 0), (32, true));

        let other_code = Autotuner::new(&rig.engine, SOUND, |_| super::accumulate(Flaw::Rounding));
        let (other_code, runs) = counted(other_code.file(Some(path.into())));
        other_code.launch_in_class(&rig.stream, &[0], grid, (&rig.x, &mut rig.y)).unwrap();
        assert_eq!(runs(), 1);

        let stored = rig.tuner(&SOUND).file(Some(path.into()));
        let stream = rig.stream.clone();
        let mut chosen = || stored.launch_in_class(&stream, &[0], grid, (&rig.x, &mut rig.y)).map(|config| config.1);
        stream.try_capture(|| chosen().map(|threads| assert_eq!(threads, 4))).unwrap();
        let before = heap::allocations();
        assert_eq!((chosen().unwrap(), heap::allocations()), (4, before));

        let text = fs::read_to_string(path).unwrap();
        for (old, new) in [("Fake H100", "Another"), ("[1,0,2]", "[1,0,3]"), ("[1,0,2]", "[]")] {
            fs::write(path, text.replace(old, new)).unwrap();
            assert_eq!(launch(&mut rig, path, &SOUND, 0), (4, true), "{new}");
        }
        rig.engine = Engine::with_options(stream.device(), Options::new(stream.device().target()).fast_math(true));
        assert_eq!(launch(&mut rig, path, &SOUND, 0), (4, true));
    });
}

#[test]
fn a_file_that_cannot_be_used_costs_a_tuning_run_and_loses_nothing() {
    with_driver(&[], |_| {
        let (mut rig, folder) = (on_fake_gpu(), tempfile::tempdir().unwrap());
        let path = &folder.path().join("tuning.json");
        let mut expect = |path: &Path, second_tunes, warning: &str| {
            assert_eq!(
                [launch(&mut rig, path, &SOUND, 0), launch(&mut rig, path, &SOUND, 0)],
                [(4, true), (4, second_tunes)]
            );
            let said = std::mem::take(&mut *rig.warnings.lock().unwrap()).join("\n");
            assert!(said.contains(warning) && said.is_empty() == warning.is_empty(), "{said}");
        };
        for (text, warning) in
            [(r#"{"format":"mosaic-tuning","version":2}"#, "version 2"), ("my notes", "not a tuning file")]
        {
            fs::write(path, text).unwrap();
            expect(path, true, warning);
            assert_eq!(fs::read_to_string(path).unwrap(), text);
        }
        expect(folder.path(), true, "not a regular file");
        expect(&path.join("below a file"), true, "not stored");

        let cut_short = r#"{"format":"mosaic-tuning","version":1,"choices":[{"ker"#;
        fs::write(path, cut_short).unwrap();
        assert_eq!(TuningFile::new(path).choices().unwrap_err().kind(), ErrorKind::InvalidData);
        expect(path, false, "is damaged");
        assert_eq!(fs::read_to_string(folder.path().join("tuning.json.damaged-1")).unwrap(), cut_short);

        fs::write(path, "\u{feff}{\"format\":\"mosaic-tuning\",\"version\":1,\"a\":1,\r\n\"choices\":[{\"b\":2}]}")
            .unwrap();
        expect(path, false, "");
        assert!(["\"a\":1", "\"b\":2"].iter().all(|field| fs::read_to_string(path).unwrap().contains(field)));
    });
}

#[test]
fn processes_that_store_at_once_keep_each_others_choices() {
    const SHARED: &str = "MOSAIC_TEST_SHARED_TUNING_FILE";
    with_driver(&[], |_| {
        if let Some(path) = std::env::var_os(SHARED) {
            let mut rig = on_fake_gpu();
            let tuner = rig.tuner(&SOUND[..1]).file(Some(path.into()));
            for class in 0..25 {
                let class = [std::process::id() as usize, class];
                tuner.launch_in_class(&rig.stream, &class, grid, (&rig.x, &mut rig.y)).unwrap();
            }
            return;
        }
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("tuning.json");
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        again.args(std::env::args().skip(1)).env(SHARED, &path).stdout(std::process::Stdio::null());
        assert!([(); 4].map(|()| again.spawn().unwrap()).iter_mut().all(|child| child.wait().unwrap().success()));
        assert_eq!(TuningFile::new(path).choices().unwrap().len(), 100);
    });
}

#[test]
fn the_simulator_stores_nothing() {
    let mut rig = Rig::on(Device::simulator(SimOptions::default()).stream().unwrap());
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(launch(&mut rig, &folder.path().join("tuning.json"), &SOUND, 0), (32, true));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_file_of_version_1_opens() {
    let choices = TuningFile::new(support::path("stored/tuning-v1.json")).choices().unwrap();
    let sum = &choices[0];
    assert_eq!((sum.kernel.as_str(), sum.class.as_str(), sum.ranking.len()), ("sum", "67108864:0a 1:-a", 9));
    assert!(choices.iter().all(|choice| choice.card.contains("sm_90a") && choice.nanoseconds > Some(0)));
}
