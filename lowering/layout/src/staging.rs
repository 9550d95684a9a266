use crate::banks::{ALL_BANKS, WORD, phase_bits};
use crate::{Bit, COLUMN, Layout, ROW, core};

/// A conversion goes in several rounds rather than take more scratch memory than this for each warp.
const BYTES_PER_WARP: usize = 2048;

/// A plan to change a tile's layout through scratch memory, in which neither the stores nor the loads have a bank
/// conflict.
#[derive(Clone, Debug)]
pub struct Staging {
    /// Register bits of both layouts. The elements that differ in these move as one vector, the first bit lowest.
    pub vector: Vec<Bit>,
    /// Other register bits of both. The elements with each value of these move in a round of their own.
    pub rounds: Vec<Bit>,
    /// The scratch memory that a round takes.
    pub bytes: usize,
    shape: [usize; 2],
    /// What each bit that is not in `rounds` contributes to an address, by exclusive-or.
    addresses: Vec<(Bit, usize)>,
}

impl Staging {
    /// Plans the conversion of elements of this many bytes, between two layouts of one shape and scope.
    pub fn new(from: &Layout, to: &Layout, element: usize) -> Self {
        let shape = from.shape();
        let all = [COLUMN, ROW].into_iter().flat_map(|axis| Bit::range(axis, 1, core(shape[axis])));
        let is_register = |bit: &Bit| !from.threads().contains(&Some(*bit)) && !to.threads().contains(&Some(*bit));
        let (mut vector, mut rest): (Vec<Bit>, Vec<Bit>) = all.partition(is_register);
        let (mut rounds, mut bytes) = (Vec::new(), shape[0] * shape[1] * element);
        while bytes > BYTES_PER_WARP * from.warps() && element << vector.len() > WORD && !vector.is_empty() {
            rounds.extend(vector.pop());
            bytes /= 2;
        }
        rest.extend(vector.split_off(vector.len().min((16 / element).ilog2() as usize)));

        // Lanes may share a word, so any bits can fill one up.
        let width = element << vector.len();
        let filler = rest.drain(..rest.len().min((WORD / width).max(1).ilog2() as usize));
        let low: Vec<Bit> = vector.iter().copied().chain(filler).collect();
        let mut addresses: Vec<(Bit, usize)> = low.iter().zip(0..).map(|(&bit, at)| (bit, element << at)).collect();

        // The lanes of a store's phase each get a bank bit. Those of a load's phase get the bank bits that their common
        // lanes have left: as their own where one is free, and else on top of a bit above the banks.
        let in_phase = |layout: &Layout, bit: &Bit| layout.threads()[..phase_bits(width)].contains(&Some(*bit));
        rest.sort_by_key(|bit| (!in_phase(from, bit), !in_phase(to, bit)));
        let unit = element << low.len();
        let mut shared_banks =
            (0..).map(|at| unit << at).zip(&rest).filter(|(_, bit)| in_phase(from, bit) && !in_phase(to, bit));
        for (&bit, own) in rest.iter().zip((0..).map(|at| unit << at)) {
            let borrowed = if own >= ALL_BANKS && in_phase(to, &bit) { shared_banks.next() } else { None };
            addresses.push((bit, own | borrowed.map_or(0, |(bank, _)| bank)));
        }
        Self { vector, rounds, bytes, shape, addresses }
    }

    /// What a bit contributes to an address, by exclusive-or.
    pub fn of_bit(&self, bit: Bit) -> usize {
        self.addresses.iter().find(|&&(own, _)| own == bit).map_or(0, |&(_, address)| address)
    }

    /// What the bits within the cores contribute to the address of a position.
    pub fn of_core(&self, at: [usize; 2]) -> usize {
        self.addresses.iter().filter(|(bit, _)| bit.is_in(at)).fold(0, |sum, (_, address)| sum ^ address)
    }

    /// What the repeats add to it.
    pub fn of_repeats(&self, at: [usize; 2]) -> usize {
        let [rows, columns] = self.shape.map(|size| size / core(size));
        (at[ROW] / core(self.shape[ROW]) * columns + at[COLUMN] / core(self.shape[COLUMN]))
            * (self.bytes / (rows * columns))
    }
}
