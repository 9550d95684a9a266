use mosaic_abi::artifact::Location;

use super::Loc;
use super::raw::spelling;

impl Loc {
    /// The innermost file position in it.
    pub fn position(self) -> Option<Location> {
        position(self.get())
    }
}

pub(super) fn position(loc: melior::ir::Location<'_>) -> Option<Location> {
    if loc.is_file_line_col_range() {
        let (line, column) = (loc.file_line_col_range_start_line(), loc.file_line_col_range_start_column());
        let file = spelling(loc.file_line_col_range_filename());
        (line != 0).then_some(Location { file, line: line as u32, column: column as u32 })
    } else if loc.is_call_site() {
        position(loc.call_site_callee()).or_else(|| position(loc.call_site_caller()))
    } else if loc.is_name() {
        position(loc.name_child_location())
    } else if loc.is_fused() {
        (0..loc.fused_num_locations()).find_map(|at| position(loc.fused_location(at)))
    } else {
        None
    }
}
