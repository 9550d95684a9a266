//! The manual's commands work, its other samples are run somewhere, and its links lead somewhere.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::support::{Ran, Scratch};

/// Commands with these words build, test or install the project, as `.ci/run` and `make install-test` do.
const BUILDS: [&str; 3] = ["make", "cargo", "scripts/setup.sh"];

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// Each page's path from the root, and its text.
fn pages() -> Vec<(String, String)> {
    let names = std::fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().file_name());
    let paths = names.map(|name| format!("docs/{}", name.display())).filter(|path| path.ends_with(".md"));
    paths.chain(["README.md".into(), "CONTRIBUTING.md".into()]).map(|path| (path.clone(), read(&path))).collect()
}

fn read(path: &str) -> String {
    std::fs::read_to_string(root().join(path)).unwrap()
}

/// The language and the text of each fenced block.
fn samples(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
}

#[test]
fn every_command_works() {
    let (cli, test) = (Path::new(env!("CARGO_BIN_EXE_mosaic-cli")), std::env::current_exe().unwrap());
    let path = format!("{}:{}", cli.parent().unwrap().display(), std::env::var("PATH").unwrap());
    let mut count = 0;
    for (name, page) in pages() {
        // It looks like a checkout in which the C library has been built.
        let scratch = Scratch::new();
        for folder in ["examples", "tests", "bindings"] {
            symlink(root().join(folder), scratch.path(folder)).unwrap();
        }
        std::fs::create_dir(scratch.path("target")).unwrap();
        symlink(test.parent().unwrap(), scratch.path("target/release")).unwrap();
        let commands = samples(&page).filter(|&(language, _)| language == "sh").flat_map(|(_, text)| text.lines());
        for command in commands.filter(|command| !command.split(' ').any(|word| BUILDS.contains(&word))) {
            let ran = Ran::from(scratch.program("sh").args(["-c", command]).env("PATH", &path));
            assert!(ran.0.status.success(), "in {name}, `{command}` failed:\n{}", ran.stderr());
            count += 1;
        }
    }
    assert!(count >= 10, "only {count} commands were found");
}

#[test]
fn every_page_with_code_is_named_by_a_test_that_runs_it() {
    const OWN_OPERATORS: &str = "bindings/python/tests/test_own_operators.py";
    let runners = |language: &str| match language {
        "rust" => Some(
            [
                "src/manual.rs",
                "kernels/src/lib.rs",
                "tests/suite/dsl/tiles/examples.rs",
                "tests/suite/blackwell/samples.rs",
                OWN_OPERATORS,
            ]
            .map(read)
            .concat(),
        ),
        "python" => Some(
            [
                "bindings/python/tests/test_manual.py",
                "bindings/python/tests/test_profile.py",
                "bindings/python/tests/test_transformers.py",
                OWN_OPERATORS,
            ]
            .map(read)
            .concat(),
        ),
        "toml" => Some(read(OWN_OPERATORS)),
        "sh" | "text" | "json" => None,
        other => panic!("nothing runs a sample in `{other}`"),
    };
    for (name, page) in pages() {
        for (language, _) in samples(&page) {
            assert!(
                runners(language).is_none_or(|tests| tests.contains(&name)),
                "nothing runs the {language} in {name}"
            );
        }
    }
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        let kept = heading.trim_start_matches(['#', ' ']).chars().filter(|&c| c.is_alphanumeric() || "-_ ".contains(c));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    for (name, page) in pages() {
        let prose: String = page.split('`').step_by(2).collect();
        for link in prose.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let own = root().join(&name);
            let target = if file.is_empty() { own } else { own.with_file_name(file) };
            assert!(link.starts_with("https://") || target.exists(), "{name} links to {link}");
            let has_section = || {
                std::fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == section)
            };
            assert!(section.is_empty() || has_section(), "{name} links to {link}");
        }
    }
}
