//! The tensor cores' instructions.

use mosaic_dialect::Opcode;

use super::emitter::{Emitter, Value};
use super::request::Request;
use crate::Result;
use crate::syntax::{Instruction, Operand, Space, Type};

const ELEMENTS: [&str; 16] =
    ["f16", "bf16", "tf32", "f32", "f64", "e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "s32", "s8", "u8", "s4", "u4", "b1"];

impl<'t> Instruction<'t> {
    /// The numbers in a modifier such as `m16n8k16`.
    fn shape(&self) -> Vec<usize> {
        let is_shape = |word: &&&str| word.strip_prefix('m').is_some_and(|rest| rest.starts_with(char::is_numeric));
        let numbers = self.words.iter().find(is_shape).into_iter().flat_map(|word| word[1..].split(['n', 'k']));
        numbers.filter_map(|number| number.parse::<u16>().ok()).map(usize::from).collect()
    }

    fn all_of(&self, choices: &[&str]) -> Vec<&'t str> {
        self.words.iter().copied().filter(|word| choices.contains(word)).collect()
    }

    /// What follows `prefix` in the modifier that starts with it.
    fn after(&self, prefix: &str) -> Option<&'t str> {
        self.words.iter().find_map(|word| word.strip_prefix(prefix))
    }
}

impl Emitter<'_, '_> {
    pub fn matrix(&mut self, instruction: &Instruction<'_>) -> Result<()> {
        let request = match instruction.words[..] {
            ["ldmatrix" | "stmatrix", ..] => Some(self.matrix_access(instruction)?),
            ["movmatrix", ..] => Some(self.with_operands("sim.movmatrix", &[1])?),
            ["mma", ..] => self.mma(instruction)?,
            ["wmma", ..] => self.wmma(instruction)?,
            ["wgmma", "fence", ..] => Some(self.request("nvvm.wgmma.fence.aligned")),
            ["wgmma", "commit_group", ..] => Some(self.request("nvvm.wgmma.commit.group.sync.aligned")),
            ["wgmma", "wait_group", ..] => {
                Some(self.request("nvvm.wgmma.wait.group.sync.aligned").with("group", self.literal(0)?))
            }
            ["wgmma", ..] => self.wgmma(instruction)?,
            _ => self.tcgen05(instruction)?,
        };
        match request {
            Some(request) => self.finish(request),
            None => self.unknown(),
        }
    }

    /// The registers of a fragment with these elements.
    fn fragment(&mut self, index: usize, element: &str) -> Result<Vec<Value>> {
        self.get_all(index, if element == "f64" { Type::B64 } else { Type::B32 })
    }

    fn matrix_access(&mut self, instruction: &Instruction<'_>) -> Result<Request> {
        let loads = instruction.name() == "ldmatrix";
        let request =
            self.request(&format!("nvvm.{}", instruction.name())).with("shape", format!("{:?}", instruction.shape()));
        let request = request
            .with("eltType", instruction.words.last().unwrap_or(&""))
            .with("num", self.operand(0)?.parts().len());
        let request = request.with("layout", if instruction.has("trans") { "col" } else { "row" });
        let request = request.pointer(self.address(loads.into(), instruction.space())?);
        Ok(if loads { request } else { request.group(self.get_all(1, Type::B32)?) })
    }

    fn mma(&mut self, instruction: &Instruction<'_>) -> Result<Option<Request>> {
        let (&[_, a, b, c], &[layout_a, layout_b]) =
            (&instruction.all_of(&ELEMENTS)[..], &instruction.all_of(&["row", "col"])[..])
        else {
            return Ok(None);
        };
        let (is_sparse, is_scaled) = (instruction.after("sp").is_some(), instruction.has("block_scale"));
        if is_sparse && is_scaled {
            return Ok(None);
        }
        let mut request = self.request(if is_sparse { "nvvm.mma.sp.sync" } else { "nvvm.mma.sync" });
        for (index, element) in [(1, a), (2, b), (3, c)] {
            request = request.typed(element, self.fragment(index, element)?);
        }
        if is_sparse {
            request = request.word(self.get(4, Type::B32)?).word(self.get(5, Type::B32)?);
        }
        if is_scaled {
            for index in 4..8 {
                request = request.group(self.get_all(index, Type::B32)?);
            }
            let scales = instruction.one_of(&["ue8m0", "ue4m3"]).unwrap_or_default();
            request =
                request.with("scales", scales).with("scale_vec", instruction.after("scale_vec::").unwrap_or_default());
        }
        let request = request
            .with("shape", format!("{:?}", instruction.shape()))
            .with("kind", instruction.after("kind::").unwrap_or_default());
        let request = request.with("multiplicandAPtxType", a).with("multiplicandBPtxType", b);
        let request = request.with("layoutA", layout_a).with("layoutB", layout_b);
        let request = request.with("intOverflowBehavior", instruction.one_of(&["satfinite"]).unwrap_or_default());
        let is_directed = instruction.one_of(&["rz", "rm", "rp"]).is_some();
        Ok(Some(request.with("b1Op", if instruction.has("xor") { "xor_popc" } else { "" })).filter(|_| !is_directed))
    }

    fn wmma(&mut self, instruction: &Instruction<'_>) -> Result<Option<Request>> {
        let (&[m, n, k], Some(&action)) = (&instruction.shape()[..], instruction.words.get(1)) else { return Ok(None) };
        let request = self.request(&format!("nvvm.wmma.{action}")).with("m", m).with("n", n).with("k", k);
        let (input, output) = match (action, &instruction.all_of(&ELEMENTS)[..]) {
            ("load" | "store", &[element]) => {
                let frag = instruction.one_of(&["a", "b", "c", "d"]).unwrap_or_default();
                let [rows, columns] = [if frag == "b" { k } else { m }, if frag == "a" { k } else { n }];
                let (layout, dense) = if instruction.has("row") { ("row", columns) } else { ("col", rows) };
                let request = request.with("frag", frag).with("eltype", element).with("layout", layout);
                let request = request.pointer(self.address((action == "load").into(), instruction.space())?);
                let request = request.group(if action == "load" { Vec::new() } else { self.fragment(1, element)? });
                let stride = instruction.operands.get(2).cloned().unwrap_or(Operand::Integer(dense as i64));
                return Ok(Some(request.word(self.read(&stride, Type::B32)?)));
            }
            _ if instruction.one_of(&["satfinite", "popc", "rz", "rm", "rp"]).is_some() => return Ok(None),
            ("mma", &[d, c]) if d == c => ("f16", d),
            ("mma", &[d, a, _, c]) if d == c => (a, d),
            _ => return Ok(None),
        };
        let request = request.with("eltypeA", input).with("eltypeB", output);
        (1..4).try_fold(request, |request, index| Ok(request.group(self.fragment(index, output)?))).map(Some)
    }

    fn wgmma(&mut self, instruction: &Instruction<'_>) -> Result<Option<Request>> {
        let (&[d, a, b], false) = (&instruction.all_of(&ELEMENTS)[..], instruction.has("sp")) else { return Ok(None) };
        let in_registers = matches!(self.operand(1)?, Operand::Vector(_));
        let first = instruction.written().into_iter().take(usize::from(!in_registers)).collect();
        let ticket = self.ticket(first);
        self.execute(self.request("sim.wgmma.take").word(ticket), 0);

        let is = |index: usize, value: i64| instruction.operands.get(index) == Some(&Operand::Integer(value));
        let sign = |index: usize| if is(index, -1) { "neg" } else { "one" };
        let request = self.request(if in_registers { Opcode::WgmmaRs.name() } else { "nvvm.wgmma.mma_async" });
        let request = request.with("shape", format!("{:?}", instruction.shape())).with("scaleD", "operand");
        let request =
            request.with("typeD", d).with("typeA", a).with("typeB", b).with("scaleA", sign(4)).with("scaleB", sign(5));
        let request = request.with("layoutA", if !in_registers && is(6, 1) { "col" } else { "row" });
        let request = request.with("layoutB", if is(7 - usize::from(in_registers), 1) { "row" } else { "col" });
        let request = request.with("satfinite", instruction.one_of(&["satfinite"]).unwrap_or_default());
        let request = request.group(self.get_all(0, Type::B32)?);
        let request = match in_registers {
            true => request.word(self.get(2, Type::B64)?).group(self.get_all(1, Type::B32)?),
            false => request.word(self.get(1, Type::B64)?).word(self.get(2, Type::B64)?),
        };
        Ok(Some(request.word(self.get(3, Type::PREDICATE)?)))
    }

    /// Each operand is a group of words, in the order in which they are written. An address of tensor memory is a number.
    fn tcgen05(&mut self, instruction: &Instruction<'_>) -> Result<Option<Request>> {
        let Some(&action) = instruction.words.get(1) else { return Ok(None) };
        let mut request = self.request(&format!("sim.tcgen05.{action}"));
        for (index, operand) in instruction.operands.iter().enumerate().skip(instruction.has_results().into()) {
            request = match operand {
                Operand::Address(..) if action == "alloc" || action == "commit" => {
                    request.pointer(self.address(index, instruction.space())?)
                }
                Operand::Address(..) => request.typed("tensor", [self.address(index, Space::Generic)?.value]),
                Operand::Vector(_) => request.typed("vector", self.get_all(index, Type::B32)?),
                _ => request.word(self.get(index, Type::B64)?),
            };
        }
        Ok(Some(request))
    }
}
