//! mbarriers, and the small operations that complete on them.

use mosaic_dialect::Opcode;

use super::emitter::{Emitter, Value};
use crate::Result;
use crate::syntax::{Instruction, Type};

impl Emitter<'_, '_> {
    /// If it `spins`, the thread would try this instruction until it gives true.
    pub fn mbarrier(&mut self, instruction: &Instruction<'_>, spins: bool) -> Result<()> {
        let (first, action) =
            (usize::from(instruction.has_results()), instruction.words.get(1).copied().unwrap_or_default());
        let name = match action {
            "init" | "inval" | "expect_tx" | "complete_tx" => action.into(),
            "arrive" | "arrive_drop" if instruction.has("expect_tx") => format!("{action}.expect_tx"),
            "arrive" | "arrive_drop" => action.into(),
            // This one blocks, so a deadlock is found at once.
            "test_wait" | "try_wait" if spins => "try_wait.parity".into(),
            "test_wait" | "try_wait" => "try_wait".into(),
            _ => return self.unknown(),
        };
        let address = self.address(first, instruction.space())?;
        let needs_number = action != "inval" && (name != action || !action.starts_with("arrive"));
        let has_number = needs_number || instruction.operands.len() > first + 1;
        let number = has_number.then(|| self.get(first + 1, Type::B32)).transpose()?;
        let request = self.request(&format!("nvvm.mbarrier.{name}")).pointer(address).group(number);
        if name != "try_wait.parity" {
            return self.finish(request);
        }
        self.execute(request, 0);
        self.set(&Value::constant(1, 1), Type::PREDICATE)
    }

    /// `st.async` and `red.async`.
    pub fn store_asynchronously(&mut self, instruction: &Instruction<'_>) -> Result<()> {
        let (ty, space) = (self.ty()?, instruction.space());
        if instruction.operands.len() != 3 || !matches!(ty.bits, 32 | 64) {
            return self.unknown();
        }
        let (mut address, mbarrier) = (self.address(0, space)?, self.address(2, space)?);
        for value in self.get_all(1, ty)? {
            let request = self.request(Opcode::StoreAsync.name()).flag("combines", instruction.name() == "red");
            let request = request.pointer(address.clone()).typed(&format!("i{}", ty.bits), [value]);
            self.execute(request.pointer(mbarrier.clone()), 0);
            address.value = self.with_constant("add", &address.value, ty.bytes() as u64);
        }
        Ok(())
    }

    /// An answer is four words: the index of the cancelled cluster's first block, and whether there is one.
    pub fn launch_control(&mut self, instruction: &Instruction<'_>) -> Result<()> {
        if instruction.has("try_cancel") {
            let (answer, mbarrier) = (self.address(0, instruction.space())?, self.address(1, instruction.space())?);
            let request = self.request("sim.cancel").flag("multicast", instruction.has("multicast::cluster::all"));
            return self.finish(request.pointer(answer).pointer(mbarrier));
        }
        let fields = ["get_first_ctaid::x", "get_first_ctaid::y", "get_first_ctaid::z", "is_canceled"];
        let first = fields.iter().position(|field| instruction.has(field)).unwrap_or(0) as u64;
        let answer = self.get(1, Type::of_bits(128))?;
        (first..4).zip(self.operand(0)?.parts()).try_for_each(|(field, target)| {
            let value = self.with_constant("lshr", &answer, 32 * field);
            self.write(target, &value, false)
        })
    }
}
