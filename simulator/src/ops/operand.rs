//! A matrix in shared memory, as the descriptor of a wgmma or of a `tcgen05` instruction lays it out.

use mosaic_abi::Result;

use super::matrix::Element;
use super::tma::swizzled;
use crate::cluster::Cluster;
use crate::place::{Access, Actor, RANK_SHIFT, Space};

/// Memory holds lines of 16-byte pieces, in groups of eight lines.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub descriptor: u64,
    /// The block whose memory it is.
    pub rank: usize,
    /// Whether a line runs along M or N, and not along K.
    pub transposed: bool,
}

impl Layout {
    /// The first `bytes` bytes of a piece.
    pub fn piece(
        self,
        cluster: &mut Cluster<'_>,
        actor: Actor<'_>,
        [line, piece]: [usize; 2],
        bytes: usize,
    ) -> Result<u128> {
        let descriptor = self.descriptor as usize;
        let [start, leading, stride] = [0, 16, 32].map(|shift| (descriptor >> shift & 0x3fff) << 4);
        let (phase, span) = (descriptor >> 49 & 7, [0, 128, 64, 32][descriptor >> 62]);
        let in_spans = |span: usize, group: usize| {
            start + line / group * stride + line % group * span + piece * 16 % span + piece * 16 / span * leading
        };
        let address = match span {
            // Blackwell's swizzle of 32-byte pieces, which repeats after four lines.
            0 if descriptor >> 61 == 1 => in_spans(128, 4) ^ (in_spans(128, 4) >> 7 & 3) << 5,
            0 if self.transposed => start + line / 8 * leading + line % 8 * 16 + piece * stride,
            0 => start + line / 8 * stride + line % 8 * 16 + piece * leading,
            _ => swizzled(in_spans(span, 8), span, phase),
        };
        let space = if self.rank == cluster.rank(actor.thread) { Space::Shared } else { Space::Cluster };
        let place = cluster.touch(
            actor,
            Access::read(space, 16).proxied(),
            (address | self.rank << RANK_SHIFT) as u64,
            bytes,
        )?;
        Ok(u128::from(place.load(0, 8)) | u128::from(place.load(8, bytes - 8)) << 64)
    }

    /// Gives `put` each element of an operand with `extent` rows or columns, after its index among those and along K.
    pub fn read(
        self,
        cluster: &mut Cluster<'_>,
        actor: Actor<'_>,
        element: Element,
        [extent, depth]: [usize; 2],
        mut put: impl FnMut(usize, usize, f64),
    ) -> Result<()> {
        let per_piece = 128 / element.bits();
        // Elements that take a byte in a register lie side by side here, and the piece ends in padding.
        let element = if let Element::Padded(format) = element { Element::Float(format) } else { element };
        let bits = element.bits();
        let (lines, length) = if self.transposed { (depth, extent) } else { (extent, depth) };
        for (line, piece) in (0..lines).flat_map(|line| (0..length / per_piece).map(move |piece| (line, piece))) {
            let contents = self.piece(cluster, actor, [line, piece], per_piece * bits / 8)?;
            for index in 0..per_piece {
                let (along, value) =
                    (piece * per_piece + index, element.unpack((contents >> (index * bits)) as u64, 0));
                if self.transposed { put(along, line, value) } else { put(line, along, value) }
            }
        }
        Ok(())
    }
}
