/// How a tile lies in shared memory, in the form that TMA writes and wgmma reads.
///
/// The tile is cut into panels of `span` bytes per row, which follow each other. Within each 8 rows of a panel, the
/// 16-byte pieces are permuted, so that a column of pieces covers all banks. With no swizzle, the tile is one panel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Swizzle {
    /// 32, 64 or 128, or zero for none.
    pub span: usize,
    /// The bytes of a row of a panel.
    pub pitch: usize,
    /// The bytes of a panel.
    pub panel: usize,
    /// The bytes of an element.
    pub element: usize,
}

impl Swizzle {
    /// The arrangement of a whole tile of this shape.
    pub fn new([rows, columns]: [usize; 2], element: usize, span: usize) -> Self {
        let pitch = if span == 0 { columns * element } else { span };
        Self { span, pitch, panel: rows * pitch, element }
    }

    /// An element's offset before the permutation.
    pub fn unpermuted(&self, [row, column]: [usize; 2]) -> usize {
        let bytes = column * self.element;
        bytes / self.pitch * self.panel + row * self.pitch + bytes % self.pitch
    }

    /// The bits of an offset that the permutation changes. It inverts each where the bit three places higher is set.
    pub fn mask(&self) -> usize {
        self.span.saturating_sub(1) & !15
    }

    /// The permutation, which is linear and its own inverse.
    pub fn permute(&self, offset: usize) -> usize {
        offset ^ (offset >> 3 & self.mask())
    }

    /// An element's offset.
    pub fn offset(&self, at: [usize; 2]) -> usize {
        self.permute(self.unpermuted(at))
    }
}
