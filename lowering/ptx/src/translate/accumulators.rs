//! Finds the uses of a wgmma's results, which are not there until a wait says so.
//!
//! Each register that may hold such a result has a ticket beside it: that of the wgmma, or zero after any other write.
//! A move copies the ticket, and any other read has the simulator check it.

use super::emitter::{Emitter, Value};
use super::flow::is_wgmma;
use crate::Result;
use crate::syntax::Instruction;

impl Emitter<'_, '_> {
    fn ticket_slot(&mut self, register: usize) -> String {
        self.frame_slot(&format!("ticket{register}"), 4)
    }

    fn held(&self, mut registers: Vec<usize>) -> Vec<usize> {
        registers.retain(|&register| self.flow.is_accumulator[register]);
        registers
    }

    fn set_tickets(&mut self, registers: Vec<usize>, ticket: &Value) {
        for register in registers {
            let slot = self.ticket_slot(register);
            self.store(ticket, &slot);
        }
    }

    /// The ticket of the latest wgmma whose results these registers hold.
    pub fn ticket(&mut self, registers: Vec<usize>) -> Value {
        let mut latest: Option<Value> = None;
        for register in self.held(registers) {
            let slot = self.ticket_slot(register);
            let own = self.load(32, &slot);
            latest = Some(latest.map_or(own.clone(), |other| {
                let is_later = self.binary("icmp ugt", &own, &other);
                self.select(&is_later, &own, &other)
            }));
        }
        latest.unwrap_or(Value::constant(32, 0))
    }

    pub fn clear_tickets(&mut self) {
        self.set_tickets(self.held((0..self.function.registers.len()).collect()), &Value::constant(32, 0));
    }

    /// What precedes an instruction.
    pub fn check_accumulators(&mut self, instruction: &Instruction<'_>) -> Result<()> {
        let read = self.held(instruction.read());
        if !read.is_empty() && instruction.name() != "mov" {
            let ticket = self.ticket(read);
            self.execute(self.request("sim.wgmma.use").word(ticket), 0);
        }
        Ok(())
    }

    /// What follows it.
    pub fn track_accumulators(&mut self, instruction: &Instruction<'_>) {
        let written = self.held(instruction.written());
        let ticket = match instruction.name() {
            _ if written.is_empty() => return,
            "mov" => self.ticket(instruction.read()),
            _ if is_wgmma(instruction) => self.execute_for_one(self.request("sim.wgmma.ticket")),
            _ => Value::constant(32, 0),
        };
        let ticket = self.resize(&ticket, 32, false);
        self.set_tickets(written, &ticket);
    }
}
