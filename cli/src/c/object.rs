//! Every thunk is the same x86-64 code. It saves the registers in which C passes arguments, and calls the C library's
//! `mosaic_thunk_call`, which reads them by the entry's signature. So writing an object needs no C compiler.

use std::env;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use mosaic::Bundle;
use object::write::{Object, Relocation, StandardSection, Symbol, SymbolSection};
use object::{
    Architecture, BinaryFormat, Endianness, RelocationFlags, SectionKind, SymbolFlags, SymbolKind, SymbolScope, elf,
};

use super::Function;

const LIBRARY: &str = "libmosaic_c.so";

struct Thunk {
    code: Vec<u8>,
    /// Where the distances to the artifact and to `mosaic_thunk_call` go.
    holes: [usize; 2],
}

fn thunk(artifact_bytes: u64, entry: u32) -> Thunk {
    let mut code = vec![0xf3, 0x0f, 0x1e, 0xfa]; // endbr64
    code.extend([0x55, 0x48, 0x89, 0xe5]); // push rbp; mov rbp, rsp
    code.extend([0x48, 0x83, 0xec, 8 * 14]); // sub rsp, 112
    // rdi, rsi, rdx, rcx, r8 and r9, by their numbers.
    for (slot, register) in (0..).zip([7, 6, 2, 1, 8, 9]) {
        code.extend([0x48 | (register >> 3) << 2, 0x89, 0x44 | (register & 7) << 3, 0x24, 8 * slot]); // mov [rsp + ..], r
    }
    for register in 0..8 {
        code.extend([0x66, 0x0f, 0xd6, 0x44 | register << 3, 0x24, 8 * (6 + register)]); // movq [rsp + ..], xmm
    }
    code.extend([0x48, 0x8d, 0x3d, 0, 0, 0, 0]); // lea rdi, [rip + artifact]
    let artifact = code.len() - 4;
    code.extend([0x48, 0xbe].into_iter().chain(artifact_bytes.to_le_bytes())); // mov rsi, size
    code.extend([0xba].into_iter().chain(entry.to_le_bytes())); // mov edx, entry
    code.extend([0x48, 0x89, 0xe1]); // mov rcx, rsp
    code.extend([0xe8, 0, 0, 0, 0]); // call mosaic_thunk_call
    let callee = code.len() - 4;
    code.extend([0xc9, 0xc3]); // leave; ret
    Thunk { code, holes: [artifact, callee] }
}

fn symbol(name: &str, kind: SymbolKind, scope: SymbolScope) -> Symbol {
    let (section, flags) = (SymbolSection::Undefined, SymbolFlags::None);
    Symbol { name: name.into(), value: 0, size: 0, kind, scope, weak: false, section, flags }
}

/// A position-independent ELF object.
pub fn object(bundle: &Bundle, functions: &[Function<'_>]) -> Result<Vec<u8>> {
    let (mut file, bytes) =
        (Object::new(BinaryFormat::Elf, Architecture::X86_64, Endianness::Little), bundle.to_bytes());
    let [text, constants] =
        [StandardSection::Text, StandardSection::ReadOnlyData].map(|section| file.section_id(section));
    // Without this, the linker makes the program's stack executable.
    file.add_section(Vec::new(), ".note.GNU-stack".into(), SectionKind::Other);
    let artifact = file.add_symbol(symbol("artifact", SymbolKind::Data, SymbolScope::Compilation));
    file.add_symbol_data(artifact, constants, &bytes, 16);
    let callee = file.add_symbol(symbol("mosaic_thunk_call", SymbolKind::Text, SymbolScope::Dynamic));
    for (index, function) in (0..).zip(functions) {
        let Thunk { code, holes } = thunk(bytes.len() as u64, index);
        let own = file.add_symbol(symbol(&function.symbol, SymbolKind::Text, SymbolScope::Dynamic));
        let start = file.add_symbol_data(own, text, &code, 16);
        for (hole, symbol, r_type) in
            [(holes[0], artifact, elf::R_X86_64_PC32), (holes[1], callee, elf::R_X86_64_PLT32)]
        {
            let (offset, flags) = (start + hole as u64, RelocationFlags::Elf { r_type });
            file.add_relocation(text, Relocation { offset, symbol, addend: -4, flags })?;
        }
    }
    Ok(file.write()?)
}

/// Links an object with `$CC`. If Mosaic's C library is installed with this program, the result loads it by itself.
pub fn shared_library(object: &[u8]) -> Result<Vec<u8>> {
    let folder = tempfile::tempdir().context("cannot make a temporary folder to link in")?;
    let [input, output] = ["entries.o", "entries.so"].map(|name| folder.path().join(name));
    fs::write(&input, object).with_context(|| format!("cannot write {}", input.display()))?;
    let linker = env::var("CC").ok().filter(|linker| !linker.trim().is_empty()).unwrap_or("cc".into());
    let mut words = linker.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).args(["-shared", "-o"]).args([&output, &input]);
    let program = env::current_exe().unwrap_or_default();
    let places = [program.with_file_name(""), program.with_file_name("../lib")];
    if let Some(place) = places.iter().find(|place| place.join(LIBRARY).is_file()) {
        command
            .arg("-L")
            .arg(place)
            .args(["-lmosaic_c", "-Wl,-rpath,$ORIGIN", "-Xlinker", "-rpath", "-Xlinker"])
            .arg(place);
    }
    let ran = command.output().with_context(|| {
        format!("`--emit shared` links with `{linker}`; install a C compiler, set CC, or use `--emit object`")
    })?;
    ensure!(
        ran.status.success(),
        "`{linker}` could not link ({}):\n{}",
        ran.status,
        String::from_utf8_lossy(&ran.stderr)
    );
    fs::read(&output).with_context(|| format!("`{linker}` wrote no library"))
}
