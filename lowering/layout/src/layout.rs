use std::fmt;

use crate::{COLUMN, LANE_BITS, ROW, core};

/// One bit of a row or a column number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bit {
    /// [`ROW`] or [`COLUMN`].
    pub axis: usize,
    /// Its value, a power of two.
    pub step: usize,
}

impl Bit {
    /// The bit of the row number with this value.
    pub const fn row(step: usize) -> Self {
        Self { axis: ROW, step }
    }

    /// The bit of the column number with this value.
    pub const fn column(step: usize) -> Self {
        Self { axis: COLUMN, step }
    }

    /// Whether it is set in a position.
    pub fn is_in(self, at: [usize; 2]) -> bool {
        at[self.axis] & self.step != 0
    }

    /// The position with this bit inverted.
    pub fn flip(self, mut at: [usize; 2]) -> [usize; 2] {
        at[self.axis] ^= self.step;
        at
    }

    /// The bits of an axis from `start` up to, and not including, `end`.
    pub fn range(axis: usize, start: usize, end: usize) -> impl DoubleEndedIterator<Item = Self> + Clone {
        (start.ilog2()..end.ilog2()).map(move |exponent| Self { axis, step: 1 << exponent })
    }
}

/// Which thread of a scope holds which elements of a tile.
///
/// An element's position is its thread's [`origin`](Self::origin) plus its [register's](Self::registers) offset. The
/// registers are whatever the threads leave, in row-major order, so two layouts are equal just when no data need move.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    shape: [usize; 2],
    /// For each bit of the lane number and then of the warp number, what it adds. No bit occurs twice.
    threads: Vec<Option<Bit>>,
    /// The odd factor of the number of warps.
    groups: usize,
    /// The axis whose repeats the groups share out, or `None` if they hold copies.
    group_axis: Option<usize>,
}

impl Layout {
    /// Gives the threads of `warps` warps these bits in order, as far as both last and the shape has them.
    fn from_bits(shape: [usize; 2], warps: usize, bits: impl IntoIterator<Item = Option<Bit>>) -> Self {
        let count = LANE_BITS + warps.trailing_zeros() as usize;
        let fitting = bits.into_iter().map(|bit| bit.filter(|bit| bit.step < core(shape[bit.axis])));
        let groups = warps / core(warps);
        let group_axis = [ROW, COLUMN].into_iter().find(|&axis| groups > 1 && shape[axis].is_multiple_of(groups));
        Self { shape, threads: fitting.chain(std::iter::repeat(None)).take(count).collect(), groups, group_axis }
    }

    /// The layout for memory that is contiguous along rows. A thread has up to `run` neighbours, the lanes go along up to
    /// `line` columns and then down, and the warps take different rows where there are enough.
    pub fn rows(shape: [usize; 2], warps: usize, run: usize, line: usize) -> Self {
        let [rows, columns] = shape.map(core);
        let run = run.min(columns).min((rows * columns / (32 * core(warps))).max(1));
        let line = line.min(columns).clamp(run, 32 * run);
        let bits =
            Bit::range(COLUMN, run, line).chain(Bit::range(ROW, 1, rows)).chain(Bit::range(COLUMN, line, columns));
        Self::from_bits(shape, warps, bits.map(Some))
    }

    /// The layout of an accumulator (`run` is 2) or of an A operand (`run` elements make 4 bytes), for `mma.sync` and
    /// for `wgmma`.
    pub fn mma(shape: [usize; 2], warps: usize, run: usize) -> Self {
        let bits = Bit::range(COLUMN, run, 4 * run).chain(Bit::range(ROW, 1, 8)).chain(Bit::range(ROW, 16, 1 << 16));
        let layout = Self::from_bits(shape, warps, bits.map(Some));
        // A warp multiplies whole rows.
        if layout.group_axis == Some(COLUMN) { layout.ungrouped() } else { layout }
    }

    /// The layout of an accumulator of `tcgen05.mma` with 128 rows to an instruction. Each warp of a warpgroup reaches 32 of
    /// them, and moves 16 at a time in the form of [`mma`](Self::mma).
    pub fn tensor_memory(shape: [usize; 2], warps: usize) -> Self {
        let lanes = Bit::range(COLUMN, 2, 8).chain(Bit::range(ROW, 1, 8));
        let bits = lanes.chain([32, 64, 16].map(Bit::row)).chain(Bit::range(ROW, 128, 1 << 16));
        Self::from_bits(shape, warps, bits.map(Some))
    }

    /// The layout nearest to this one in which eight lanes cover a line of a row, with up to `run` neighbours each.
    pub fn coalesced(&self, run: usize) -> Self {
        let run = Self::rows(self.shape, self.warps(), run, 8 * run).run(run);
        let line = (8 * run).min(core(self.shape[COLUMN]));
        let is_free = |bit: &Bit| bit.axis == ROW || bit.step >= line;
        let (lanes, warps) = self.threads.split_at(LANE_BITS);
        let others = lanes.iter().flatten().copied().chain(self.register_bits(ROW)).chain(self.register_bits(COLUMN));
        let mut spare = Bit::range(COLUMN, run, line).chain(others.filter(is_free));
        let kept = [None; LANE_BITS].into_iter().chain(warps.iter().map(|bit| bit.filter(is_free)));
        Self::from_bits(self.shape, self.warps(), kept.map(|bit| bit.or_else(|| spare.next())))
    }

    /// Reads the form that `Display` writes.
    pub fn parse(text: &str, shape: [usize; 2], warps: usize) -> Result<Self, String> {
        let mut bits = Vec::new();
        for word in text.split([' ', ',']).filter(|word| !["", "lanes", "warps", "copies"].contains(word)) {
            let axis = [ROW, COLUMN].into_iter().zip(['r', 'c']).find(|&(_, letter)| word.starts_with(letter));
            let bit = axis.and_then(|(axis, _)| Some(Bit { axis, step: word[1..].parse().ok()? }));
            match bit {
                None if word == "-" => bits.push(None),
                Some(bit) if bits.contains(&Some(bit)) => return Err(format!("`{word}` occurs twice")),
                Some(bit) if bit.step.is_power_of_two() && bit.step < core(shape[bit.axis]) => bits.push(Some(bit)),
                _ => {
                    return Err(format!(
                        "`{word}` is not a bit of a row or a column number of a {}x{} tile",
                        shape[0], shape[1]
                    ));
                }
            }
        }
        let layout = Self::from_bits(shape, warps, bits.iter().copied());
        let layout = if text.contains("copies") { layout.ungrouped() } else { layout };
        let (given, needed) = (bits.len(), layout.threads.len());
        if given == needed { Ok(layout) } else { Err(format!("it has {given} bits, and {warps} warps need {needed}")) }
    }

    /// The tile's rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// What each bit of the thread number adds, the lanes' bits first.
    pub fn threads(&self) -> &[Option<Bit>] {
        &self.threads
    }

    /// The number of warps in the scope.
    pub fn warps(&self) -> usize {
        self.groups << (self.threads.len() - LANE_BITS)
    }

    /// The odd factor of the number of warps. A thread's group is its number without the bits in `threads`.
    pub fn groups(&self) -> usize {
        self.groups
    }

    /// The axis along which the groups lie and the distance between them, unless they hold copies.
    pub fn group_step(&self) -> Option<(usize, usize)> {
        self.group_axis.map(|axis| (axis, self.shape[axis] / self.groups))
    }

    /// The position of a thread's first register.
    pub fn origin(&self, thread: usize) -> [usize; 2] {
        let mut at = [0; 2];
        if let Some((axis, step)) = self.group_step() {
            at[axis] = step * (thread >> self.threads.len());
        }
        let set = self.threads.iter().enumerate().filter(|(index, _)| thread >> index & 1 != 0);
        set.filter_map(|(_, bit)| *bit).fold(at, |at, bit| bit.flip(at))
    }

    /// The bits of an axis's core that tell a thread's registers apart, lowest first.
    pub fn register_bits(&self, axis: usize) -> impl Iterator<Item = Bit> {
        Bit::range(axis, 1, core(self.shape[axis])).filter(|&bit| !self.threads.contains(&Some(bit)))
    }

    /// A thread's offsets along one axis, in rising order.
    pub fn offsets(&self, axis: usize) -> Vec<usize> {
        let taken: usize = self.threads.iter().flatten().filter(|bit| bit.axis == axis).map(|bit| bit.step).sum();
        let extent = self.group_step().filter(|&(own, _)| own == axis).map_or(self.shape[axis], |(_, step)| step);
        (0..extent).filter(|offset| offset & taken == 0).collect()
    }

    /// Each register's offset from its thread's origin.
    pub fn registers(&self) -> Vec<[usize; 2]> {
        let columns = self.offsets(COLUMN);
        self.offsets(ROW).into_iter().flat_map(|row| columns.iter().map(move |&column| [row, column])).collect()
    }

    /// How many neighbours in a row each thread has, up to `most`, which is a power of two.
    pub fn run(&self, most: usize) -> usize {
        let steps = self.threads.iter().flatten().filter(|bit| bit.axis == COLUMN).map(|bit| bit.step);
        steps.fold(most.min(core(self.shape[COLUMN])), usize::min)
    }

    /// The bits of the thread number that change nothing. Of the threads that hold copies, the one with none of these
    /// bits set is the one that stores.
    pub fn copy_mask(&self) -> usize {
        let own: usize =
            self.threads.iter().enumerate().filter(|(_, bit)| bit.is_none()).map(|(index, _)| 1 << index).sum();
        let of_groups = if self.group_axis.is_none() { self.groups.next_power_of_two() - 1 } else { 0 };
        own | of_groups << self.threads.len()
    }

    /// The same threads, over another shape, with each bit changed as `change` says. Bits that the shape lacks are dropped.
    pub fn map(&self, shape: [usize; 2], change: impl Fn(usize, Option<Bit>) -> Option<Bit>) -> Self {
        let bits = self.threads.iter().enumerate().map(|(index, &bit)| change(index, bit));
        let group_axis = self.group_axis.filter(|&axis| shape[axis].is_multiple_of(self.groups));
        Self { group_axis, ..Self::from_bits(shape, self.warps(), bits) }
    }

    /// The same bits over another shape. To size 1 along an axis, this is the layout of a reduction's result, and of what
    /// can be broadcast into `self` for free.
    pub fn resized(&self, shape: [usize; 2]) -> Self {
        self.map(shape, |_, bit| bit)
    }

    /// The layout that the elements have if they are put in this shape, row by row, and no data moves. There may be none.
    pub fn reshaped(&self, shape: [usize; 2]) -> Option<Self> {
        let distance =
            |axis: usize, step: usize, shape: [usize; 2]| if axis == ROW { step * shape[COLUMN] } else { step };
        let bits = [COLUMN, ROW].into_iter().flat_map(|axis| Bit::range(axis, 1, core(shape[axis])));
        let image = |old: Bit| {
            bits.clone().find(|new| distance(new.axis, new.step, shape) == distance(old.axis, old.step, self.shape))
        };
        let threads = self.threads.iter().map(|bit| bit.map_or(Some(None), |bit| image(bit).map(Some)));
        // Groups that share out the rows each have an equal part of the elements in order, in any shape.
        let keeps_groups = self.group_axis.is_none_or(|axis| axis == ROW && shape[ROW].is_multiple_of(self.groups));
        Some(Self { shape, threads: threads.collect::<Option<_>>()?, ..self.clone() }).filter(|_| keeps_groups)
    }

    /// The layout of half as many elements, once each pair that differs in `bit` has become one. If threads told the two
    /// apart, they now hold copies.
    pub fn without(&self, bit: Bit) -> Self {
        let mut shape = self.shape;
        shape[bit.axis] /= 2;
        let lowered = |own: Bit| {
            if own.axis == bit.axis && own.step > bit.step { Bit { step: own.step / 2, ..own } } else { own }
        };
        self.map(shape, |_, own| own.filter(|&own| own != bit).map(lowered))
    }

    /// The same threads, with the positions along `axis` so numbered that each has `run` neighbours, in the order of their
    /// own numbers. Groups along that axis come last.
    pub fn blocked(&self, axis: usize, run: usize) -> Self {
        let rank = |end: usize| self.threads[..end].iter().flatten().filter(|bit| bit.axis == axis).count();
        let mut shape = self.shape;
        shape[axis] = (run << rank(self.threads.len())) * if self.group_axis == Some(axis) { self.groups } else { 1 };
        self.map(shape, |index, bit| {
            bit.map(|bit| if bit.axis == axis { Bit { axis, step: run << rank(index) } } else { bit })
        })
    }

    /// The same, with each lane bit that adds nothing given one of `spare`, as long as they last.
    pub fn with_lanes(&self, mut spare: impl Iterator<Item = Bit>) -> Self {
        let mut threads = self.threads.clone();
        threads[..LANE_BITS].iter_mut().for_each(|bit| *bit = bit.or_else(|| spare.next()));
        Self { threads, ..self.clone() }
    }

    /// Which bit of the thread number adds `bit`, unless registers do.
    pub fn thread_bit(&self, bit: Bit) -> Option<usize> {
        self.threads.iter().position(|&own| own == Some(bit))
    }

    /// The same, with each group holding a copy of the whole tile.
    pub fn ungrouped(&self) -> Self {
        Self { group_axis: None, ..self.clone() }
    }

    /// The layout that the transpose has if no data moves.
    pub fn transposed(&self) -> Self {
        let flip = |bit: Bit| Bit { axis: 1 - bit.axis, ..bit };
        let threads = self.threads.iter().map(|bit| bit.map(flip)).collect();
        Self {
            shape: [self.shape[1], self.shape[0]],
            threads,
            groups: self.groups,
            group_axis: self.group_axis.map(|axis| 1 - axis),
        }
    }

    /// The nearest layout in which the part of this shape at these offsets is a subset of every thread's registers.
    pub fn sliceable(&self, offsets: [usize; 2], part: [usize; 2]) -> Self {
        let limits = [ROW, COLUMN].map(|axis| core(offsets[axis] | part[axis] | self.shape[axis]));
        let fits = |bit: &Bit| bit.step < limits[bit.axis];
        // The highest bits are given away first, which keeps the runs long.
        let mut spare: Vec<Bit> = self.register_bits(COLUMN).chain(self.register_bits(ROW)).filter(fits).collect();
        let threads =
            self.threads.iter().map(|bit| bit.and_then(|bit| if fits(&bit) { Some(bit) } else { spare.pop() }));
        let group_axis = self.group_axis.filter(|&axis| part[axis] == self.shape[axis]);
        Self { threads: threads.collect(), group_axis, ..self.clone() }
    }

    /// A layout of a larger shape from which `self` is broadcast for free. Threads that hold copies spread over it.
    pub fn spread(&self, shape: [usize; 2]) -> Self {
        let grown = [COLUMN, ROW].into_iter().filter(|&axis| self.shape[axis] != shape[axis]);
        let mut spare = grown.flat_map(|axis| Bit::range(axis, 1, core(shape[axis])));
        Self { shape, threads: self.threads.iter().map(|bit| bit.or_else(|| spare.next())).collect(), ..self.clone() }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("lanes")?;
        for (index, bit) in self.threads.iter().enumerate() {
            f.write_str(if index == LANE_BITS { ", warps " } else { " " })?;
            match bit {
                Some(Bit { axis, step }) => write!(f, "{}{step}", ["r", "c"][*axis])?,
                None => f.write_str("-")?,
            }
        }
        let could_share = self.groups > 1 && self.shape.iter().any(|size| size.is_multiple_of(self.groups));
        f.write_str(if could_share && self.group_axis.is_none() { ", copies" } else { "" })
    }
}
